"""Events, and streams whose copies run beside the kernels.

A copy is as slow as a card may make it. Its target holds garbage from the moment that it is queued, and gets its bytes
only when something waits for it. So a kernel that reads the target too early gives wrong results, and so does a source
that is reused too early.
"""

from collections import deque

from tests.support.ptx.launch import CardFault

_GARBAGE = 0xFF  # As a scale, it is NaN or huge.


class Event:
    def __init__(self):
        self.launches = 0  # that have ended once it is passed
        self.stream, self.copies = None, 0  # and the copies of that stream
        self._was_queried = False

    def record(self, stream):
        self._was_queried = False
        stream.record(self)

    def synchronize(self):
        if self.stream:
            self.stream.finish(self.copies)

    def query(self):
        """The first answer is no, so that callers meet both."""
        if self._was_queried:
            self.synchronize()
            return True
        self._was_queried = True
        return False


class CopyStream:
    def __init__(self, cuda):
        self._cuda = cuda
        self._awaited_launches = 0
        self._finished_copies, self._pending = 0, deque()

    def copy(self, source, target):
        start = target.data_ptr()
        for launch in self._cuda.launches_after(self._awaited_launches):
            if launch.may_touch(start, start + target.nbytes):
                raise CardFault(f"a copy overwrites memory that a queued {launch.program.name} still reads")
        target.fill_(_GARBAGE)
        self._pending.append((source, target))

    def finish(self, copies):
        while self._finished_copies < copies:
            source, target = self._pending.popleft()
            target.copy_(source)
            self._finished_copies += 1

    def record(self, event):
        event.stream, event.copies = self, self._finished_copies + len(self._pending)

    def wait_event(self, event):
        self._awaited_launches = max(self._awaited_launches, event.launches)
