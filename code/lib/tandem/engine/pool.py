"""Which cache pages are in use."""

from collections.abc import Iterable


class PagePool:
    """Pages with reference counts. Whoever writes to a shared page takes a copy first."""

    def __init__(self, num_pages: int) -> None:
        self.num_pages = num_pages
        self._references = [0] * num_pages
        # A stack: reusing the latest page keeps the rest of a large CPU cache from ever being touched.
        self._free = list(reversed(range(num_pages)))

    @property
    def num_free(self) -> int:
        return len(self._free)

    def is_shared(self, page: int) -> bool:
        return self._references[page] > 1

    def take(self) -> int:
        page = self._free.pop()
        self._references[page] = 1
        return page

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            assert self._references[page] > 0, "a free page cannot be shared"
            self._references[page] += 1

    def release(self, pages: Iterable[int]) -> None:
        for page in pages:
            assert self._references[page] > 0, "a page was released twice"
            self._references[page] -= 1
            if not self._references[page]:
                self._free.append(page)
