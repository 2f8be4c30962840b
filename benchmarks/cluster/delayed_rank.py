"""longdraft, with each message to the next rank held back as a slow network would hold it.

    python -m benchmarks.cluster.delayed_rank SECONDS run --distributed ...

Messages wait at the same time, so this adds latency and does not limit the bandwidth.
"""

import sys
import threading
import time
from queue import SimpleQueue
from unittest.mock import patch

from longdraft.cli.main import main as longdraft
from longdraft.runtime.ranks.ring import Message, Ring


def main() -> None:
    delay, send = float(sys.argv.pop(1)), Ring.send
    held = SimpleQueue[tuple[float, Ring, Message]]()  # each with the time at which it is due

    def hold(ring: Ring, message: Message) -> None:
        held.put((time.monotonic() + delay, ring, message))

    def release() -> None:
        while True:
            due, ring, message = held.get()
            time.sleep(max(due - time.monotonic(), 0))
            send(ring, message)

    threading.Thread(target=release, daemon=True).start()
    with patch.object(Ring, "send", hold):
        longdraft()


if __name__ == "__main__":
    main()
