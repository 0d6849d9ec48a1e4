"""Finds the name that somebody meant to write."""

from collections.abc import Iterable
from difflib import get_close_matches

LONGEST_NAME = 64  # no real name is longer, and comparing long texts is slow
_SHORTEST_WITH_TYPOS = 3  # one letter away from a name such as `to` is simply another word


def nearest(name: str, known: Iterable[str], likeness: float = 0.6) -> str | None:
    """The known name that is most like this one, if any is as alike as `likeness`, from 0 to 1.

    Letter case, `_` and `-` make no difference, and neither does the order of the letters.
    """
    if len(name) > LONGEST_NAME:
        return None
    given, names = _plain(name), {_plain(each): each for each in known}
    if given in names:
        return names[given]
    candidates = [each for each in names if len(each) >= _SHORTEST_WITH_TYPOS]
    reordered = [each for each in candidates if sorted(each) == sorted(given)]
    found = reordered or get_close_matches(given, candidates, n=1, cutoff=likeness)
    return names[found[0]] if found else None


def _plain(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "")
