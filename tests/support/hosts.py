"""Several hosts on this machine, for the tests and benchmarks of clusters. It needs util-linux and iproute2.

Each host has its own network, host name and process namespaces. The hosts reach each other, and have no route out.
They all end when the process that made them does.
"""

import itertools
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import psutil

from tests.support.paths import ROOT

LONGDRAFT = sys.executable, "-m", "longdraft"

_ENVIRONMENT = {
    "PYTHONPATH": str(ROOT),
    "GLOO_SOCKET_IFNAME": "eth0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
}
_HOLD = "echo; read _"  # reports that the namespaces exist, and keeps them until its input closes
_PORTS = itertools.count(20000)


def can_make_hosts() -> bool:
    check = "unshare --map-root-user --net --pid --fork --mount-proc ip link add type veth"
    return subprocess.run(check, shell=True, capture_output=True).returncode == 0


def _started(command: list[str], held: ExitStack) -> subprocess.Popen[bytes]:
    """The command writes a line when it is ready."""
    process = held.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=ROOT))
    assert process.stdout
    if not process.stdout.readline():
        raise OSError(f"This failed: {' '.join(command)}")
    return process


class Job:
    """A command that runs on a host."""

    def __init__(self, command: list[str], environment: Mapping[str, str], held: ExitStack) -> None:
        self._out, self._err = (held.enter_context(tempfile.NamedTemporaryFile()) for _ in range(2))  # noqa: SIM115
        self._nsenter = subprocess.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, stdout=self._out, stderr=self._err
        )

    @property
    def out(self) -> str:
        return Path(self._out.name).read_text(errors="replace")

    @property
    def err(self) -> str:
        return Path(self._err.name).read_text(errors="replace")

    @property
    def process(self) -> psutil.Process:
        return psutil.Process(self._nsenter.pid).children()[0]

    @property
    def has_ended(self) -> bool:
        return self._nsenter.poll() is not None

    @contextmanager
    def paused(self) -> Iterator[None]:
        """nsenter stops after its child, and continues it again. A SIGCONT that came before that stop would be lost."""
        self.process.suspend()
        os.waitid(os.P_PID, self._nsenter.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        yield
        self._nsenter.send_signal(signal.SIGCONT)

    def wait(self, seconds: float = 600) -> int:
        return self._nsenter.wait(seconds)

    def output(self) -> str:
        """Wait for the command, which must succeed."""
        if code := self.wait():
            raise RuntimeError(f"A command ended with code {code}:\n{self.out}{self.err}")
        return self.out


class Host:
    def __init__(self, number: int, in_switch: list[str], folder: Path, held: ExitStack) -> None:
        self.name, self.address = f"host{number}", f"192.0.2.{number + 1}"
        self._held = held
        self.environment = os.environ | _ENVIRONMENT | {"RAY_TMPDIR": str(folder)}
        namespaces = ["unshare", "--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
        script = f"hostname {self.name} && mount --bind {folder}/hosts /etc/hosts && ip link set lo up && {_HOLD}"
        holder = _started([*in_switch, *namespaces, "sh", "-c", script], held)
        (self.init,) = psutil.Process(holder.pid).children()

    def start(self, *command: object, **variables: object) -> Job:
        enter = ["nsenter", "-t", self.init.pid, "-U", "-n", "-u", "-p", "-m", "--preserve-credentials", f"--wd={ROOT}"]
        environment = self.environment | {name: str(value) for name, value in variables.items()}
        return Job([*map(str, enter), *map(str, command)], environment, self._held)

    def kill(self) -> None:
        """All its processes end at once."""
        with suppress(psutil.NoSuchProcess):
            self.init.kill()


class Hosts(list[Host]):
    def __init__(self, count: int) -> None:
        with ExitStack() as held:
            folder = Path(held.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))  # Ray needs a short path
            names = "".join(f"192.0.2.{number + 1} host{number}\n" for number in range(count))
            (folder / "hosts").write_text(f"127.0.0.1 localhost\n{names}")
            switch = _started(["unshare", "--map-root-user", "--net", "sh", "-c", _HOLD], held)
            self._in_switch = ["nsenter", "-t", str(switch.pid), "-U", "-n", "--preserve-credentials"]
            self.extend(Host(number, self._in_switch, folder, held) for number in range(count))
            self._join_by_bridge()
            for host in self:
                host.start("sh", "-c", f"ip address add {host.address}/24 dev eth0 && ip link set eth0 up").output()
            self._held = held.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self._held.close()

    def cut_link(self, host: Host) -> None:
        """Its packets are dropped, and nobody is told."""
        self._ip(f"link set dev {host.name} nomaster")

    def start_ranks(self, *commands: tuple[object, ...]) -> list[Job]:
        """One command on each host, with the variables that torchrun would set."""
        group = {"WORLD_SIZE": len(commands), "MASTER_ADDR": self[0].address, "MASTER_PORT": next(_PORTS)}
        return [self[rank].start(*command, RANK=rank, **group) for rank, command in enumerate(commands)]

    def start_ray(self, cores: list[int], **variables: object) -> str:
        """Make each of the first hosts a node with so many cores. Return the cluster's address."""
        head = self[0]
        for host, count in zip(self, cores, strict=False):
            role = ["--head", "--include-dashboard=false"] if host is head else [f"--address={head.address}:6379"]
            own = [f"--node-ip-address={host.address}", f"--num-cpus={count}", "--object-store-memory=100000000"]
            ray = Path(sys.executable).with_name("ray")
            host.start(ray, "start", "--disable-usage-stats", *role, *own, **variables).output()
        return f"{head.address}:6379"

    def _join_by_bridge(self) -> None:
        self._ip("link add name switch up type bridge")
        for host in self:
            self._ip(f"link add name {host.name} master switch up type veth peer name eth0 netns {host.init.pid}")

    def _ip(self, arguments: str) -> None:
        subprocess.run([*self._in_switch, "ip", *arguments.split()], check=True)
