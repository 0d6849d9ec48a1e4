"""The cap on what one tool call shows the model."""

MAX_LINES = 2000
MAX_BYTES = 50 * 1024


def head(text: str) -> tuple[str, bool]:
    """The start of `text` that fits, and whether anything was cut. Only an overlong first line is split."""
    if len(text) <= MAX_LINES:
        return text, False
    kept = text[:MAX_BYTES].encode(errors="replace")[:MAX_BYTES].decode(errors="ignore")
    lines = kept.split("\n", MAX_LINES)
    if len(lines) > MAX_LINES and (lines[-1] or len(kept) < len(text)):
        return "\n".join(lines[:-1]), True
    if len(kept) == len(text):
        return text, False
    if len(lines) > 1 and text[len(kept)] != "\n":
        kept = "\n".join(lines[:-1])
    return kept, True


def tail(text: str) -> tuple[str, bool]:
    """The end of `text` that fits, and whether anything was cut. Only an overlong last line is split."""
    if len(text) <= MAX_LINES:
        return text, False
    kept = text[-MAX_BYTES:].encode(errors="replace")[-MAX_BYTES:].decode(errors="ignore")
    first, *rest = kept.rsplit("\n", MAX_LINES + kept.endswith("\n"))
    too_many = len(rest) == MAX_LINES + kept.endswith("\n")
    starts_mid_line = len(kept) < len(text) and text[-len(kept) - 1] != "\n"
    if too_many or (starts_mid_line and any(line.strip() for line in rest)):
        return kept[len(first) + 1 :], True
    return kept, len(kept) < len(text)
