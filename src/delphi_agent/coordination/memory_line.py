"""The line for a pool's slots, in the process."""

from bisect import bisect_left, insort


class Line:
    """The lease names that wait for a slot of one pool, ordered by the time since which each is ready."""

    def __init__(self) -> None:
        self._since: dict[str, int] = {}
        self._order: list[tuple[int, str]] = []  # (since, name), kept sorted

    def __len__(self) -> int:
        return len(self._order)

    def join(self, name: str, since: int) -> None:
        if self._since.get(name) != since:
            self.leave(name)
            self._since[name] = since
            insort(self._order, (since, name))

    def leave(self, name: str) -> None:
        if name in self._since:
            del self._order[self.ahead_of(name)]
            del self._since[name]

    def ahead_of(self, name: str) -> int:
        """How many names come before this one. That is all of them if it is not in line."""
        if name not in self._since:
            return len(self._order)
        return bisect_left(self._order, (self._since[name], name))

    def first(self, count: int) -> list[str]:
        return [name for _, name in self._order[: max(count, 0)]]
