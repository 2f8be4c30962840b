"""Keeps track of the copies of recurrent state. Caches that grow with the text need none."""

from dataclasses import dataclass, field

from longdraft.runtime.request import shared_length

_REWRITTEN_TOKENS = 64


@dataclass(eq=False)
class Snapshot:
    """It serves any prefix of `tokens` that reaches `state_at`, since its rings hold the rows from there on."""

    index: int
    tokens: list[int]
    state_at: int
    end: int  # the position after the last row of each ring's copy
    salt: str  # as in `Sequence`
    prompt_length: int  # of its request. The snapshot lies inside that prompt, at its end, or after a reply.
    shared: dict["Snapshot", int] = field(default_factory=dict)  # its tokens in common with each of the others
    later_turns: int = 0  # how many prompts have gone on from its own
    was_restored: bool = False
    last_use: int = 0
    floor: int = 0  # `Snapshots._floor` at its last use

    def is_continued_by(self, other: "Snapshot") -> bool:
        """A template or an edit may rewrite a reply and the end of its prompt, so a next turn need not share those."""
        needed = min(self.state_at, self.prompt_length - _REWRITTEN_TOKENS)
        return len(other.tokens) == other.prompt_length and self.shared[other] >= max(needed, 1)

    @property
    def is_outdated(self) -> bool:
        """A snapshot inside a prompt waits for a prompt that parts from it there, so it outlasts its own turn."""
        if len(self.tokens) < self.prompt_length:
            return self.later_turns > 1 and not self.was_restored
        return self.later_turns > 0

    @property
    def leads_to_another(self) -> bool:
        """If so, it can still serve an edit of a later turn."""
        return any(length >= self.state_at for length in self.shared.values())

    @property
    def saving(self) -> int:
        """The tokens that would be prefilled again without it."""
        served = [length for other, length in self.shared.items() if length >= other.state_at]
        return len(self.tokens) - max(served, default=0)


class Snapshots:
    """A fixed number, allocated with the runner.

    Those of a conversation's earlier turns are evicted first. The others go by what they save, as in GreedyDual: each
    eviction raises a floor, and each use lifts a snapshot to that floor plus its saving. So a long history outlives
    many short ones, but not for ever.
    """

    def __init__(self, count: int) -> None:
        self.count = count
        self.kept: list[Snapshot] = []
        self._uses = self._floor = 0

    def add(
        self,
        tokens: list[int],
        state_at: int,
        end: int,
        sparing: Snapshot | None = None,
        salt: str = "",
        prompt_length: int | None = None,
    ) -> Snapshot:
        """The caller fills it. It replaces those that it makes needless, or else the one of least worth."""
        new = Snapshot(-1, list(tokens), state_at, end, salt, prompt_length or len(tokens))
        for old in list(self.kept):
            shared = shared_length(old.tokens, tokens) if old.salt == salt else 0
            if old.state_at >= state_at and shared == len(old.tokens):
                self.drop(old)
                continue
            old.shared[new] = new.shared[old] = shared
            old.later_turns += old.is_continued_by(new)
            if new.prompt_length < min(len(tokens), old.prompt_length):  # An earlier reply is leaving its slot.
                new.later_turns += new.is_continued_by(old)
        if len(self.kept) == self.count:
            self._evict([old for old in self.kept if old is not sparing])
        new.index = min(set(range(self.count)) - {old.index for old in self.kept})
        self.kept.append(new)
        self._touch(new)
        return new

    def use(self, snapshot: Snapshot) -> None:
        snapshot.was_restored = True
        self._touch(snapshot)

    def drop(self, snapshot: Snapshot) -> None:
        """One that has been evicted already is left alone."""
        if snapshot in self.kept:
            self.kept.remove(snapshot)
            for other in snapshot.shared:
                del other.shared[snapshot]

    def _touch(self, snapshot: Snapshot) -> None:
        self._uses += 1
        snapshot.last_use, snapshot.floor = self._uses, self._floor

    def _evict(self, candidates: list[Snapshot]) -> None:
        if outdated := [each for each in candidates if each.is_outdated]:
            self.drop(min(outdated, key=lambda each: (each.leads_to_another, each.last_use)))
            return
        victim = min(candidates, key=lambda each: (each.floor + each.saving, each.last_use))
        self._floor = max(self._floor, victim.floor + victim.saving)
        self.drop(victim)
