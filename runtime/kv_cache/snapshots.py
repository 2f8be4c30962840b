"""Keeps track of the copies of recurrent state. Caches that grow with the text need none."""

from dataclasses import dataclass

from longdraft.runtime.request import shared_length


@dataclass(eq=False)
class Snapshot:
    """It serves any prefix of `tokens` that reaches `state_at`, since its rings hold the rows from there on."""

    index: int
    tokens: list[int]
    state_at: int
    end: int  # the position after the last row of each ring's copy
    salt: str  # as in `Sequence`
    last_use: int = 0


class Snapshots:
    """A fixed number, allocated with the runner."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.kept: list[Snapshot] = []
        self._uses = 0

    def add(
        self, tokens: list[int], state_at: int, end: int, sparing: Snapshot | None = None, salt: str = ""
    ) -> Snapshot:
        """The caller fills it. It replaces those that it makes needless, or else the one of least worth."""

        def is_needless(old: Snapshot) -> bool:
            is_covered = old.state_at >= state_at and shared_length(old.tokens, tokens) == len(old.tokens)
            return is_covered and old.salt == salt

        self.kept = [old for old in self.kept if not is_needless(old)]
        if len(self.kept) == self.count:
            self.kept.remove(min((old for old in self.kept if old is not sparing), key=self._worth))
        index = min(set(range(self.count)) - {old.index for old in self.kept})
        self.kept.append(Snapshot(index, list(tokens), state_at, end, salt))
        self.use(self.kept[-1])
        return self.kept[-1]

    def use(self, snapshot: Snapshot) -> None:
        self._uses += 1
        snapshot.last_use = self._uses

    def _worth(self, snapshot: Snapshot) -> float:
        """Length counts beside age, so that an agent's short side requests do not push out its long history."""
        return len(snapshot.tokens) / (self._uses - snapshot.last_use + 1) ** 2
