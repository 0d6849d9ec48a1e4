"""Seeded text and files."""

import hashlib
import io
import random
import tarfile
from functools import cache
from itertools import accumulate

NEEDLE = "deprecated_handler"  # in every 500th file of a repository


@cache
def _corpus():
    """2 MB of made-up words in lines, with the skew of a real vocabulary and some that are not ASCII."""
    rng = random.Random(1)
    words = ["".join(rng.choices("etaoinshrdlucmfwyp", k=rng.randint(2, 9))) for _ in range(5000)]
    words[40:46] = ["größe", "数据", '"quoted"', "call(x)", "a/b.py", "42"]
    weights = list(accumulate(1 / rank for rank in range(1, len(words) + 1)))
    lines = (rng.choices(words, cum_weights=weights, k=rng.randint(3, 14)) for _ in range(40_000))
    return "\n".join(map(" ".join, lines))


def text(rng, size):
    """That many characters."""
    corpus = _corpus() * (size // len(_corpus()) + 2) if size > len(_corpus()) // 2 else _corpus()
    start = rng.randrange(len(corpus) - size)
    return corpus[start : start + size]


def repository(count):
    """The content by path: a dozen files to a folder, most of them small and a few large."""
    rng, folders, files = random.Random(count), ["src"], {}
    for number in range(count):
        if number % 12 == 11:
            folders.append(f"{rng.choice(folders)}/part{len(folders)}")
        content = text(rng, min(int(rng.lognormvariate(7.3, 1.1)), 200_000))
        marker = f"\n{NEEDLE}()\n" if number % 500 == 0 else "\n"
        files[f"{rng.choice(folders[-5:])}/module_{number}.py"] = (content + marker).encode()
    return files


def archive(files):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz", compresslevel=1) as tar:
        for path, content in files.items():
            member = tarfile.TarInfo(path)
            member.size, member.mtime = len(content), 1_700_000_000
            tar.addfile(member, io.BytesIO(content))
    return packed.getvalue()


def unpacked(packed):
    with tarfile.open(fileobj=io.BytesIO(packed)) as tar:
        return {member.name: tar.extractfile(member).read() for member in tar if member.isfile()}


def large_file(path, megabytes):
    """Like media or a model's weights, it neither compresses nor repeats."""
    rng = random.Random(megabytes)
    with path.open("wb") as file:
        for _ in range(megabytes):
            file.write(rng.randbytes(1_000_000))
    return path


def digest(path):
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def skills(folder, count):
    rng = random.Random(count)
    for number in range(count):
        skill = folder / f"public/skill-{number}"
        (skill / "references").mkdir(parents=True)
        (skill / "references/notes.md").write_text(text(rng, 6000))
        description = " ".join(text(rng, 250).split())
        (skill / "SKILL.md").write_text(
            f"---\nname: skill-{number}\ndescription: >\n  {description}\nlicense: MIT\n---\n"
            f"# Skill {number}\n\n{text(rng, 4000)}\n"
        )
