"""Makes two TUN interfaces, and passes packets between them after a delay. Some kernels have no `netem`.

    python -m benchmarks.slow_link SECONDS FIRST SECOND

`hosts.py` runs it. It ends when its input closes.
"""

import fcntl
import os
import select
import struct
import sys
import time
from collections import deque
from contextlib import suppress

_TUNSETIFF, _IFF_TUN, _IFF_NO_PI = 0x400454CA, 0x1, 0x1000


def _interface(name: str) -> int:
    descriptor = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(descriptor, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _IFF_TUN | _IFF_NO_PI))
    return descriptor


def main() -> None:
    delay, first, second = float(sys.argv[1]), _interface(sys.argv[2]), _interface(sys.argv[3])
    other_end = {first: second, second: first}
    packets = deque[tuple[float, int, bytes]]()  # each with the time at which it is due, and its destination
    print(flush=True)
    while True:
        timeout = max(packets[0][0] - time.monotonic(), 0) if packets else None
        for source in select.select([sys.stdin.fileno(), first, second], [], [], timeout)[0]:
            if source not in other_end:
                return
            packets.append((time.monotonic() + delay, other_end[source], os.read(source, 1 << 16)))
        while packets and packets[0][0] <= time.monotonic():
            with suppress(OSError):  # the other end is not up yet
                os.write(*packets.popleft()[1:])


if __name__ == "__main__":
    main()
