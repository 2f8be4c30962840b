"""A model of torch's CUDA caching allocator, with its default settings, on one stream."""

from dataclasses import dataclass

from longdraft.runtime.backends.sizes import round_up

MIB = 1 << 20


@dataclass(eq=False)
class Block:
    size: int
    is_small: bool  # requests of up to 1 MiB have a pool of their own
    before: "Block | None" = None  # its neighbours in one segment from the driver
    after: "Block | None" = None
    requested: int = 0


class AllocatorModel:
    def __init__(self):
        self.reserved = self.peak_reserved = self.in_use = 0
        self._free = []

    def allocate(self, nbytes):
        size = round_up(max(nbytes, 1), 512)
        is_small = size <= MIB
        fitting = [block for block in self._free if block.is_small == is_small and block.size >= size]
        if fitting:
            block = min(fitting, key=lambda each: each.size)
            self._free.remove(block)
        else:
            block = Block(2 * MIB if is_small else 20 * MIB if size < 10 * MIB else round_up(size, 2 * MIB), is_small)
            self.reserved += block.size
            self.peak_reserved = max(self.peak_reserved, self.reserved)
        if block.size - size > (0 if is_small else MIB):
            rest = Block(block.size - size, is_small, block, block.after)
            if block.after:
                block.after.before = rest
            block.size, block.after = size, rest
            self._free.append(rest)
        block.requested = nbytes
        self.in_use += nbytes
        return block

    def free(self, block):
        self.in_use -= block.requested
        for neighbour in (block.before, block.after):
            if neighbour in self._free:
                self._free.remove(neighbour)
                block.size += neighbour.size
                if neighbour is block.before:
                    block.before = neighbour.before
                else:
                    block.after = neighbour.after
        if block.before:
            block.before.after = block
        if block.after:
            block.after.before = block
        self._free.append(block)

    def empty_cache(self):
        """Only a segment with nothing in it goes back to the driver."""
        whole = [block for block in self._free if not block.before and not block.after]
        self.reserved -= sum(block.size for block in whole)
        self._free = [block for block in self._free if block not in whole]
