"""Pauses between attempts on a session that keeps failing."""

from time import monotonic

FIRST_PAUSE_SECONDS = 0.4
LONGEST_PAUSE_SECONDS = 30


class Backoff:
    """Doubles the pause after each failure in a row, so that a broken session costs little."""

    def __init__(self) -> None:
        self._failing: dict[str, tuple[float, float]] = {}  # the pause and its end, by name

    def note_failure(self, name: str) -> None:
        pause = FIRST_PAUSE_SECONDS
        if name in self._failing:
            pause = min(2 * self._failing[name][0], LONGEST_PAUSE_SECONDS)
        self._failing[name] = pause, monotonic() + pause

    def note_success(self, name: str) -> None:
        self._failing.pop(name, None)

    def is_paused(self, name: str) -> bool:
        return name in self._failing and monotonic() < self._failing[name][1]

    def forget_old(self) -> None:
        """Forgets the sessions that were not tried again, because another node has seen to them."""
        long_ago = monotonic() - LONGEST_PAUSE_SECONDS
        self._failing = {name: pause for name, pause in self._failing.items() if pause[1] > long_ago}
