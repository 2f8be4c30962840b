"""Batches on Ray. Ray runs only in namespaces of the test's own, with no route out and no telemetry."""

import ipaddress
import json
import shutil
import signal
import sys

import pytest

from longdraft.runtime.batch.ray.connection import PRIVATE_INSTANCE
from tests.support import tiny
from tests.support.hosts import LONGDRAFT
from tests.support.lines import NOISY, TEXT, batch_file, records
from tests.support.servers import wait_until

COUNT = 150
QUICK_HEALTH_CHECKS = {  # Ray's defaults take half a minute to give a node up
    "RAY_health_check_period_ms": 500,
    "RAY_health_check_timeout_ms": 2000,
    "RAY_health_check_failure_threshold": 4,
}


class Batch:
    """Items with three shared prefixes."""

    def __init__(self, folder, longdraft, count):
        self.model = tiny.model(folder, "qwen35moe", ("Q8_0",)).path
        items = ({"id": n, "prompt": f"{TEXT[n % 3 * 50 :][:60]} {n}"} for n in range(count))
        self.line = "batch", batch_file(folder / "in.jsonl", *items), "-m", self.model, "--backend", "cpu"
        self.line += "-c", 256, "-n", 60, "-np", 2, "--seed", 1, *NOISY
        self._longdraft, self._local = longdraft, folder / "local.jsonl"
        self.out = folder / "out.jsonl"

    def start(self, host, *flags, **variables):
        return host.start(*LONGDRAFT, *self.line, "-o", self.out, *flags, **variables)

    def written(self):
        """The whole lines so far."""
        return [json.loads(line) for line in self.out.read_text().split("\n")[:-1]] if self.out.exists() else []

    def hosts(self, since=0):
        """The hosts that answered the lines from this index on."""
        return {record["batch"].get("host") for record in self.written()[since:]}

    def assert_as_local(self):
        """Every id is there once."""
        assert self._longdraft(*self.line, "-o", self._local)[0] == 0
        assert self._ids(self.out) == self._ids(self._local)

    def _ids(self, path):
        return sorted((record["id"], record["tokens"]) for record in records(path))


def test_a_private_instance_gives_the_ids_of_a_local_batch_and_listens_only_on_loopback(hosts, longdraft, tmp_path):
    batch = Batch(tmp_path, longdraft, 60)
    del hosts[0].environment["RAY_USAGE_STATS_ENABLED"]  # longdraft must turn it off itself
    driver = batch.start(hosts[0], "--ray", "local", "--replicas", 2, "-t", 1)
    wait_until(lambda: batch.written() or driver.has_ended)
    with driver.paused():
        sockets = hosts[0].start("ss", "-Hltn").output()
        server = next(each for each in driver.process.children() if each.name() == "gcs_server")
        assert server.environ()["RAY_USAGE_STATS_ENABLED"] == "0"
    assert driver.wait() == 0, driver.err
    batch.assert_as_local()
    assert {(record["batch"]["host"], record["batch"]["device"]) for record in batch.written()} == {("host0", "cpu")}
    listening = [line.split()[3].rpartition(":") for line in sockets.splitlines()]
    addresses = [
        ipaddress.ip_address(host.strip("[]").removeprefix("::ffff:").replace("*", "::")) for host, *_ in listening
    ]
    assert addresses and all(address.is_loopback for address in addresses), sockets
    assert "8265" not in [port for *_, port in listening]  # the dashboard's


def test_a_sweep_with_votes_gives_the_results_of_a_local_batch(hosts, longdraft, tmp_path):
    batch = Batch(tmp_path, longdraft, 4)
    batch.line += "--sweep", "n=9,30", "--samples", 3, "--vote", "[a-z]"
    driver = batch.start(hosts[0], "--ray", "local", "--replicas", 2, "-t", 1)
    assert driver.wait() == 0, driver.err
    assert longdraft(*batch.line, "-o", tmp_path / "local.jsonl")[0] == 0
    on_ray, local = (
        {(each["id"], *each["sweep"].values()): (each["tokens"], each["vote"]) for each in records(path)}
        for path in (batch.out, tmp_path / "local.jsonl")
    )
    assert on_ray == local and len(local) == 8


def test_two_nodes_give_the_ids_of_a_local_batch_after_the_driver_and_then_a_node_are_killed(
    hosts, longdraft, tmp_path
):
    batch = Batch(tmp_path, longdraft, COUNT)
    address = hosts.start_ray([1, 1], **QUICK_HEALTH_CHECKS)

    driver = batch.start(hosts[0], "--ray", address)
    wait_until(lambda: batch.written() or driver.has_ended)
    driver.process.kill()
    driver.wait()
    first = len(batch.written())
    assert 0 < first < COUNT, driver.err
    without_ray = tmp_path / "without-ray.jsonl"
    without_ray.write_bytes(batch.out.read_bytes())

    driver = batch.start(hosts[0], "--ray", "auto")
    wait_until(lambda: "host1" in batch.hosts(since=first) or driver.has_ended)
    hosts[1].kill()
    assert driver.wait() == 0, driver.err
    assert "the replica on host1 is lost" in driver.err and "Its items go to the others" in driver.err
    assert f"{first} done before" in driver.err
    assert batch.hosts() == {"host0", "host1"}
    batch.assert_as_local()

    batch.out = without_ray
    assert longdraft(*batch.line, "-o", batch.out)[0] == 0
    batch.assert_as_local()


@pytest.mark.parametrize("fault", ["model", "template", "release", "device"])
def test_a_replica_that_differs_is_refused_or_noted(hosts, longdraft, tmp_path, small_path, fault):
    """The difference is planted on host1, by a mount or by a module that Python imports at its start."""
    batch = Batch(tmp_path, longdraft, 10_000)
    planted = {
        "model": "",
        "template": "",
        "release": "from longdraft.runtime.storage import arithmetic; arithmetic.ARITHMETIC += 1",
        "device": "from longdraft.runtime.planning.devices import Device; Device.kind = 'sm_90'",
    }
    (tmp_path / "sitecustomize.py").write_text(planted[fault])
    hosts[1].environment["PYTHONPATH"] += f":{tmp_path}"
    if fault == "model":
        hosts[1].start("mount", "--bind", small_path, batch.model).output()
    if fault == "template":
        (other := tmp_path / "other.gguf").write_bytes(batch.model.read_bytes().replace(b"{% for ", b"{%-for ", 1))
        hosts[1].start("mount", "--bind", other, batch.model).output()
    address = hosts.start_ray([int(fault == "device"), 1])
    driver = batch.start(hosts[0], "--ray", address)
    if fault == "device":
        assert driver.wait(120) == 2 and "add --allow-mixed-replicas" in driver.err
        assert len(batch.hosts()) <= 1 and "RAY_AUTH_MODE=token" in driver.err
        before_refusal = len(batch.written())  # The replica that loaded first may have answered some items.
        driver = batch.start(hosts[0], "--ray", address, "--allow-mixed-replicas")
        wait_until(lambda: len(batch.hosts(since=before_refusal)) == 2 or driver.has_ended)
        driver.process.send_signal(signal.SIGINT)
        assert driver.wait(120) == 130 and "the cluster is mixed" in driver.err
        places = {(record["batch"]["host"], record["batch"]["device"]) for record in batch.written()}
        assert places == {("host0", "cpu"), ("host1", "sm_90")}
    else:
        causes = {"model": "is another model", "template": "tokenizer or template", "release": "the driver runs"}
        assert driver.wait() == 2
        assert "the replica on host1 is refused" in driver.err and causes[fault] in driver.err
        assert not batch.written()


def test_the_items_of_a_frozen_replica_go_to_its_replacement(hosts, longdraft, tmp_path):
    batch = Batch(tmp_path, longdraft, 60)
    impatient = "from longdraft.runtime.batch.ray import driver; driver._SILENT_SECONDS = 5; "
    impatient += "from longdraft.cli.app import main; main()"
    line = *batch.line, "-o", batch.out, "--ray", "local", "--replicas", 1, "-t", 1
    driver = hosts[0].start(sys.executable, "-c", impatient, *line, **PRIVATE_INSTANCE)
    wait_until(lambda: batch.written() or driver.has_ended)
    next(each for each in driver.process.children(recursive=True) if "Replica" in each.name()).suspend()
    assert driver.wait() == 0 and "it was silent for 5 seconds" in driver.err, driver.err
    batch.assert_as_local()


def test_a_frozen_load_is_noticed_while_another_replica_keeps_answering(hosts, longdraft, tmp_path):
    batch = Batch(tmp_path, longdraft, 100_000)
    frozen = (
        "import time; from longdraft.runtime.llm_engine import LLMEngine; LLMEngine.load = lambda _: time.sleep(999)"
    )
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nif 'default_worker' in str(sys.argv):\n    {frozen}")
    hosts[1].environment["PYTHONPATH"] += f":{tmp_path}"
    impatient = "from longdraft.runtime.batch.ray import driver as d; d._WAIT_SECONDS = 999; d._SILENT_SECONDS = 15; "
    impatient += "d.longest_load_seconds = lambda _: 0; from longdraft.cli.app import main; main()"
    line = *batch.line, "-o", batch.out, "--ray", hosts.start_ray([1, 1])
    driver = hosts[0].start(sys.executable, "-c", impatient, *line)
    wait_until(lambda: "the replica on host1 is lost: it was silent" in driver.err or driver.has_ended, 60)
    assert batch.hosts() == {"host0"} and not driver.has_ended


def test_replies_under_way_are_saved_and_go_on_with_or_without_ray(hosts, longdraft, tmp_path):
    batch = Batch(tmp_path, longdraft, 1)
    batch.line += "-c", 16384, "-n", 10_000, "--spec-type", "none", "-t", 1
    batch_file(tmp_path / "in.jsonl", {"id": 0, "prompt": "hi", "n": 2})
    folder = tmp_path / "out.jsonl.runs"

    def saved():
        return [path.read_bytes().count(b'"tokens"') for path in folder.glob("*.run")]

    driver = batch.start(hosts[0], "--ray", "local", "--replicas", 1)
    wait_until(lambda: len(saved()) == 2 and min(saved()) > 9 or driver.has_ended)
    hosts[0].kill()
    driver.wait()
    counts = saved()
    shutil.copytree(folder, tmp_path / "locally.jsonl.runs")
    batch.start(hosts[1], "--ray", "local", "--replicas", 1).output()
    for name in ("locally.jsonl", "whole.jsonl"):
        assert longdraft(*batch.line, "-o", tmp_path / name)[0] == 0
    on_ray, locally, whole = (records(tmp_path / f"{name}.jsonl")[0]["samples"] for name in ("out", "locally", "whole"))
    for samples in (on_ray, locally):
        assert [each["tokens"] for each in samples] == [each["tokens"] for each in whole]
        assert min(each["stats"]["resumed_tokens"] for each in samples) >= min(counts) - 1 >= 9
    assert not folder.exists()


def test_auto_gives_up_on_a_dead_head(hosts, longdraft, tmp_path):
    batch = Batch(tmp_path, longdraft, 1)
    hosts.start_ray([1])
    hosts[0].kill()
    impatient = "from longdraft.runtime.batch.ray import connection as c; c._JOIN_SECONDS = 3; "
    impatient += "from longdraft.cli.app import main; main()"
    driver = hosts[1].start(sys.executable, "-c", impatient, *batch.line, "-o", batch.out, "--ray", "auto")
    assert driver.wait(60) == 2 and "head did not answer" in driver.err, driver.err


_LOSES_CTRL_C = """
import contextlib, signal, ray
from longdraft.cli.app import main
wait = ray.wait
def lossy(*arguments, **options):
    ray.wait = wait
    with contextlib.suppress(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)
    return wait(*arguments, **options)
ray.wait = lossy
main()
"""


def test_ctrl_c_ends_the_driver_even_if_ray_loses_the_exception(hosts, longdraft, tmp_path):
    batch = Batch(tmp_path, longdraft, 5)
    line = *batch.line, "-o", batch.out, "--ray", "local"
    driver = hosts[0].start(sys.executable, "-c", _LOSES_CTRL_C, *line, **PRIVATE_INSTANCE)
    assert driver.wait() == 130, driver.err


def test_an_address_that_does_not_answer_is_refused_at_once(hosts, longdraft, tmp_path):
    driver = Batch(tmp_path, longdraft, 1).start(hosts[0], "--ray", f"{hosts[1].address}:6379")
    assert driver.wait(120) == 2 and f"Cannot reach Ray at {hosts[1].address}:6379" in driver.err


def test_without_ray_the_flag_gives_the_install_line(longdraft, small_path, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    items = batch_file(tmp_path / "in.jsonl", {"id": 1, "prompt": "a"})
    code, _, err = longdraft("batch", items, "-o", tmp_path / "out.jsonl", "-m", small_path, "--ray", "local")
    assert code == 2 and "pip install '.[ray]'" in err
