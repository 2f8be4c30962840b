"""Hands out the pages of the KV cache, and finds those that already hold a prefix. It touches no tensor."""

from dataclasses import dataclass, field

from longdraft.runtime.backends.sizes import PAGE
from longdraft.runtime.request import shared_length

_SHORT_BRANCH = 4  # pages


@dataclass(eq=False)
class Page:
    number: int
    holders: int = 1  # sequences. Only a full page can have more than one.
    tokens: list[int] = field(default_factory=list)  # those that it is known to hold
    parent: "Page | None" = None  # the page before it, once it holds a token
    children: list["Page"] = field(default_factory=list)
    salt: str = ""  # only sequences with this cache salt can find it


class PrefixTree:
    """A page that nobody holds is idle: it keeps its tokens until its memory is needed.

    A sequence holds all the pages from the root to its end, and releases the last one first. So a page turns idle after
    its children, and the page that has been idle for longest has none.
    """

    def __init__(self, pages: int, idle_pages: int | None = None) -> None:
        """The pages that have been used exceed the peak number in use by at most `idle_pages`, or else by that peak."""
        self._idle_pages = idle_pages
        self._count = pages
        self._root = Page(-1)
        self._untouched = list(reversed(range(pages)))
        self._freed: list[int] = []
        self._idle: dict[Page, None] = {}  # oldest first
        self._most_held = 0

    @property
    def available(self) -> int:
        return len(self._untouched) + len(self._freed) + len(self._idle)

    def match(self, tokens: list[int], salt: str = "") -> tuple[list[Page], int]:
        """The pages that hold the longest prefix of `tokens`, and that prefix's length."""
        path: list[Page] = []
        length, parent = 0, self._root
        while length == len(path) * PAGE and (children := [page for page in parent.children if page.salt == salt]):
            wanted = tokens[length : length + PAGE]
            parent = max(children, key=lambda page: _match_rank(page, wanted))
            shared, _ = _match_rank(parent, wanted)
            if not shared:
                break
            path.append(parent)
            length += shared
        return path, length

    def hold(self, page: Page) -> None:
        page.holders += 1
        self._idle.pop(page, None)

    def release(self, page: Page, keeps_tokens: bool = True) -> None:
        page.holders -= 1
        if page.holders:
            return
        if page.children or (page.tokens and keeps_tokens):
            self._idle[page] = None
        else:
            self._freed.append(self._detach(page))

    def allocate(self) -> Page:
        """Untouched pages cost no RAM. So once there are enough idle pages, one of those is evicted instead."""
        self._most_held = max(self._most_held, self._count - self.available + 1)
        if self._freed:
            return Page(self._freed.pop())
        most_idle = self._most_held if self._idle_pages is None else self._idle_pages
        if self._untouched and len(self._idle) < max(most_idle, 1):
            return Page(self._untouched.pop())
        return Page(self._evict())

    def extend(self, page: Page, previous: Page | None, tokens: list[int], salt: str = "") -> Page:
        """Record that a page now holds more tokens. If that makes it the twin of a full page, return that one."""
        if not page.parent:
            page.parent, page.salt = previous or self._root, salt
            page.parent.children.append(page)
        page.tokens += tokens
        if len(page.tokens) == PAGE:
            for twin in page.parent.children:
                if twin is not page and twin.salt == salt and twin.tokens == page.tokens:
                    self.hold(twin)
                    self.release(page, keeps_tokens=False)
                    return twin
        return page

    def demote(self, page: Page) -> None:
        """A text has parted from this page. If little follows it, that is usually a reply which a template rewrote."""
        branch = [page]
        for each in branch:
            branch += each.children
            if len(branch) > _SHORT_BRANCH or each.holders:
                return
        self._idle = dict.fromkeys(reversed(branch)) | self._idle

    def forget_idle(self) -> None:
        while self._idle:
            self._freed.append(self._evict())

    def _evict(self) -> int:
        oldest = next(iter(self._idle))
        del self._idle[oldest]
        return self._detach(oldest)

    def _detach(self, page: Page) -> int:
        assert not page.children
        if page.parent:
            page.parent.children.remove(page)
        return page.number


def _match_rank(page: Page, wanted: list[int]) -> tuple[int, int]:
    """How many tokens they share. Of two pages that share as many, the one with fewer others is the better."""
    shared = len(wanted) if page.tokens == wanted else shared_length(page.tokens, wanted)
    return shared, -len(page.tokens)
