"""Gives each of a kernel's registers a place in a warp's register file.

PTX has a register for every value, often thousands. Those that live within one basic block share places, so that the
file fits the CPU's cache.
"""

# In the order of `SpecialRegister` in core/launch.h. A result that is not wanted goes to the first.
_SPECIAL = ["_", "%carry", "%tid.x", "%laneid", *(f"%{name}.{axis}" for name in ("ctaid", "nctaid") for axis in "xyz")]


def _short_lives(basic_blocks):
    """For each register that one basic block writes before it reads, and no other block uses: its last use."""
    last_use, home, is_short = {}, {}, {}
    index = 0
    for block, uses in enumerate(basic_blocks):
        for names, results in uses:
            for name in names:
                if name not in home:
                    home[name] = block
                    is_short[name] = name in results and names.count(name) == 1
                elif home[name] != block:
                    is_short[name] = False
                last_use[name] = index
            index += 1
    return {name: last for name, last in last_use.items() if is_short[name] and name not in _SPECIAL}


def allocate(basic_blocks, is_wide):
    """Return each register's place, and the size of the file.

    A basic block has a pair for each instruction: the registers that it names, and those of them that it writes.
    """
    last_use = _short_lives(basic_blocks)
    places = {name: place for place, name in enumerate(_SPECIAL)}
    size, free = len(places), {1: [], 2: []}  # by the places that a register takes
    for index, (names, _) in enumerate(use for uses in basic_blocks for use in uses):
        for name in names:
            if name in places:
                continue
            if "." in name:
                raise NotImplementedError(f"the PTX executor lacks the register {name}")
            width = 2 if is_wide(name) else 1
            if name in last_use and free[width]:
                places[name] = free[width].pop()
            else:
                places[name] = size
                size += width
        for name in names:
            if last_use.get(name) == index:
                del last_use[name]
                free[2 if is_wide(name) else 1].append(places[name])
    return places, size
