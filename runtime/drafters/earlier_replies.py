"""N-gram drafts from the replies to earlier requests. Only requests with the same cache salt share them."""

from itertools import takewhile

from longdraft.runtime.drafters.ngram import NgramDrafter

_MOST_SALTS = 8
_MOST_TOKENS = 1 << 17  # for one salt. When they are reached, its replies are forgotten.
_MOST_OF_A_REPLY = 4096  # Indexing more at once would stall the other requests.
_LONGEST_MATCH, _SHORTEST_MATCH = 12, 3
_SEPARATOR = -1


class EarlierReplies:
    def __init__(self) -> None:
        self._by_salt: dict[str, tuple[list[int], NgramDrafter]] = {}  # the last that was added to comes last

    def add(self, salt: str, reply: list[int]) -> None:
        if len(reply) <= _SHORTEST_MATCH:
            return
        kept = self._by_salt.pop(salt, None)
        if kept is None or len(kept[0]) > _MOST_TOKENS:
            kept = [], NgramDrafter(_LONGEST_MATCH, _SHORTEST_MATCH)
        text, index = self._by_salt[salt] = kept
        text += [*reply[-_MOST_OF_A_REPLY:], _SEPARATOR]
        index.follow(text, len(text))
        if len(self._by_salt) > _MOST_SALTS:
            # A request with "cache_prompt": false has a salt of its own. So salts with one reply go first.
            older = list(self._by_salt)[:-1]
            del self._by_salt[min(older, key=lambda each: self._by_salt[each][0].count(_SEPARATOR) > 1)]

    def match(self, salt: str, tokens: list[int], limit: int) -> tuple[int, list[int]]:
        """The length of the best match, and what followed it."""
        if salt not in self._by_salt:
            return 0, []
        text, index = self._by_salt[salt]
        matched, end = index.best_match(tokens, text)
        draft = list(takewhile(_SEPARATOR.__ne__, text[end : end + limit])) if matched else []
        return (matched, draft) if draft else (0, [])
