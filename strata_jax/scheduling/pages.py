"""The pool's pages, and how many running sequences use each."""

import collections


class Pages:
    """A page that nobody uses is free, but keeps its rows until it is taken, so it can still be shared."""

    def __init__(self, count: int) -> None:
        self._users = [0] * count
        self._free = collections.OrderedDict.fromkeys(range(count))  # the next to be taken comes first

    @property
    def free(self) -> int:
        return len(self._free)

    def is_used(self, page: int) -> bool:
        return self._users[page] > 0

    def take(self) -> int:
        page = next(iter(self._free))
        self.share(page)
        return page

    def share(self, page: int) -> None:
        self._free.pop(page, None)
        self._users[page] += 1

    def release(self, page: int, *, is_cached: bool) -> None:
        self._users[page] -= 1
        if not self._users[page]:
            self._free[page] = None
            self._free.move_to_end(page, last=is_cached)
