"""Tool names that every provider accepts."""

import hashlib
import re


def legal_name(text: str) -> str:
    """A name that must change ends in a hash. It depends on `text` alone, so that policies can rely on it."""
    legal = re.sub(r"[^A-Za-z0-9_-]", "_", text)
    if legal == text and 0 < len(text) <= 64:
        return text
    return f"{legal[:55]}_{hashlib.sha256(text.encode()).hexdigest()[:8]}"
