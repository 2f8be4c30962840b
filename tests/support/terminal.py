"""Runs longdraft on a pseudo-terminal, and emulates the screen that a user would see."""

import os
import pty
import select
import subprocess
import sys
import termios

import pyte

ROWS = 24


class Emulator:
    def __init__(self, columns):
        self.screen = pyte.HistoryScreen(columns, ROWS, history=100_000)
        self.feed = pyte.ByteStream(self.screen).feed

    def rows(self):
        """Each as a list of cells, the scroll-back first."""
        lines = [*self.screen.history.top, *(self.screen.buffer[y] for y in range(ROWS))]
        return [[line[x] for x in range(max(line, default=-1) + 1)] for line in lines]

    def lines(self):
        return "\n".join("".join(cell.data for cell in row).rstrip() for row in self.rows()).rstrip().split("\n")

    def look_of(self, text):
        """The cell in which the text starts."""
        return next(row[line.index(text)] for row, line in zip(self.rows(), self.lines(), strict=False) if text in line)


class Terminal(Emulator):
    def __init__(self, *arguments, columns=120, before="", stdout=None, **variables):
        """`before` is Python that runs in the process first. `stdout` may be redirected to a file."""
        super().__init__(columns)
        self.device, terminal = pty.openpty()
        termios.tcsetwinsize(terminal, (ROWS, columns))
        environment = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1", "NO_COLOR": ""} | variables
        login = "import fcntl, termios; fcntl.ioctl(0, termios.TIOCSCTTY)"
        command = [
            sys.executable,
            "-c",
            f"{login}\n{before}\nfrom longdraft.cli.app import main; main()",
            *map(str, arguments),
        ]
        streams = {"stdin": terminal, "stdout": stdout or terminal, "stderr": terminal}
        self.process = subprocess.Popen(command, env=environment, start_new_session=True, **streams)
        os.close(terminal)
        self.all = self.unread = b""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self.device)

    def until(self, wanted):
        """Return what came before that text."""
        while wanted.encode() not in self.unread:
            assert self._read(), self.unread[-2000:]
        shown, _, self.unread = self.unread.partition(wanted.encode())
        return shown

    def press(self, keys):
        os.write(self.device, keys.encode())

    def type(self, keys, wanted):
        self.until("\x1b[?2004h")  # the editor is reading
        self.press(keys)
        return self.until(wanted)

    def resize(self, columns):
        termios.tcsetwinsize(self.device, (ROWS, columns))
        self.screen.resize(ROWS, columns)

    def wait(self):
        while self._read():
            pass
        return self.process.wait(60)

    def _read(self):
        assert select.select([self.device], [], [], 120)[0], self.unread[-2000:]
        try:
            data = os.read(self.device, 65536)
        except OSError:  # the other end has closed
            return False
        self.all, self.unread = self.all + data, self.unread + data
        self.feed(data)
        return True
