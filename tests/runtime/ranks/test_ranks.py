"""One model on several hosts. Each rank runs in namespaces of the test's own, with no route out."""

import json
import re
import shutil
import signal
import sys
from pathlib import Path

import pytest

from longdraft.runtime.storage.arithmetic import release
from tests.support import tiny
from tests.support.hosts import LONGDRAFT
from tests.support.lines import NOISY, TEXT, batch_file, records
from tests.support.servers import wait_until

RANK = "--distributed", "-t", 1
FOLLOWER = *LONGDRAFT, "run", *RANK  # it takes the model from rank 0


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A hybrid with an MTP head, and room for a long run."""
    metadata, tensors = tiny.parts_of("qwen35moe", ("Q8_0",))
    path = tmp_path_factory.mktemp("ranks") / "hybrid.gguf"
    tiny.write_gguf(path, metadata | {"qwen35moe.context_length": 1 << 16}, tensors)
    return "-m", path, "--backend", "cpu"


def asked(count):
    return "-p", TEXT, "--seed", 1, "-n", count, *NOISY


def serve_at_random(hosts, folder, ranks, seed):
    cases = "dense", "hybrid with experts", "deepseek"
    leader = sys.executable, "-m", "tests.support.rank_traffic", folder, seed, *cases
    jobs = hosts.start_ranks(leader, *[(*FOLLOWER, "--rank-timeout", 60)] * (ranks - 1))
    counts = [json.loads(line) for line in jobs[0].output().splitlines()]
    assert [job.wait() for job in jobs] == [0] * ranks
    assert len(counts) == len(cases)
    for events in counts:
        assert events["a guess is accepted"] and events["a guess is rejected"], events
        assert events["a page has two holders"] and events["steps in flight"] >= ranks, events


@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_give_the_logit_bits_of_one_process(hosts, tmp_path, ranks):
    serve_at_random(hosts, tmp_path, ranks, seed=ranks)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4, 16))
def test_the_same_with_many_seeds(hosts, tmp_path, seed):
    serve_at_random(hosts, tmp_path, 2 + seed % 2, seed)


def test_a_batch_under_torchrun_gives_the_results_of_one_process(hosts, longdraft, model, tmp_path):
    items = batch_file(tmp_path / "in.jsonl", *({"id": n, "prompt": TEXT[: 30 * n + 1]} for n in range(9)))
    line = "batch", items, *model, "-c", 1024, "--seed", 1, "-n", 30, *NOISY
    assert longdraft(*line, "-o", tmp_path / "alone.jsonl")[0] == 0
    torchrun = Path(sys.executable).with_name("torchrun"), "--nnodes", 2, "--master-addr", hosts[0].address
    split = *LONGDRAFT, *line, "-o", tmp_path / "split.jsonl", *RANK
    jobs = [hosts[rank].start(*torchrun, "--node-rank", rank, "--no-python", *split) for rank in range(2)]
    assert [job.output() for job in jobs] == ["", ""]
    assert "CPU@1" in jobs[0].err
    alone, on_ranks = (records(tmp_path / name) for name in ("alone.jsonl", "split.jsonl"))
    assert [(each["id"], each["tokens"]) for each in on_ranks] == [(each["id"], each["tokens"]) for each in alone]
    assert sum(each["stats"]["accepted"] for each in on_ranks) > 0


_CLIENTS = """
import concurrent.futures, json, sys, httpx
def ask(seed):
    body = {"prompt": sys.argv[1], "seed": seed, "n_predict": 30, "return_tokens": True}
    body |= {"temperature": 4, "top_k": 0, "min_p": 0, "ignore_eos": True}
    return httpx.post("http://127.0.0.1:8080/completion", json=body, timeout=120, trust_env=False).json()["tokens"]
print(json.dumps(list(concurrent.futures.ThreadPoolExecutor(4).map(ask, range(4)))))
"""


def test_a_server_on_two_ranks_gives_the_replies_of_one_process_and_ends_with_its_ranks(hosts, result, model):
    line = *LONGDRAFT, "serve", *model, "-c", 1024, "-np", 4, *RANK
    leader, follower = hosts.start_ranks(line, line)
    wait_until(lambda: "the model is ready" in leader.err or leader.has_ended)
    replies = json.loads(hosts[0].start(sys.executable, "-c", _CLIENTS, TEXT).output())
    flags = "-p", TEXT, "-no-cnv", "-n", 30, "--temp", 4, "--top-k", 0, "--min-p", 0, "--ignore-eos"
    assert replies == [result("run", *model, *flags, "--seed", seed)["tokens"] for seed in range(4)]
    follower.process.kill()
    assert leader.wait(60) == 1 and "lost rank 1 (host1)" in leader.err


@pytest.mark.parametrize("fault", ["killed", "cut off"])
def test_a_lost_rank_ends_the_run_by_name_and_resuming_gives_the_same_text(hosts, result, model, tmp_path, fault):
    saved, timeout = tmp_path / "my.run", ("--rank-timeout", 8)
    line = *LONGDRAFT, "run", *model, *asked(-1), "-c", 1 << 16, "--save", saved, *RANK, *timeout, "--jsonl"
    leader, follower = hosts.start_ranks(line, line)
    wait_until(lambda: leader.out.count("\n") > 40 or leader.has_ended)
    if fault == "killed":
        follower.process.kill()
    else:
        hosts.cut_link(hosts[1])
    assert leader.wait(60) == 1
    cause = "closed its connection" if fault == "killed" else "was silent for 8 seconds"
    assert f"lost rank 1 (host1), which {cause}" in leader.err and "the run is saved" in leader.err
    assert f"resume {saved} --distributed" in leader.err
    assert fault == "killed" or (follower.wait(60) == 1 and "lost rank 0 (host0)" in follower.err)

    before = json.loads(leader.out.splitlines()[-1])["tokens"]
    count = len(before) + 30
    if fault == "killed":
        line = *LONGDRAFT, "resume", saved, "-n", count, *RANK, "--json"
        resumed = json.loads(hosts.start_ranks(line, line)[0].output())
    else:
        resumed = result("resume", saved, "-n", count)
    assert resumed["stats"]["resumed_tokens"] == len(before) > 0
    assert resumed["tokens"] == result("run", *model, *asked(count), "-c", 1 << 16)["tokens"]


def test_the_state_that_ranks_save_on_ctrl_c_serves_one_process(hosts, result, model, tmp_path):
    saved = tmp_path / "my.run"
    line = *LONGDRAFT, "run", *model, *asked(-1), "-c", 1 << 16, "--save", saved, *RANK, "--jsonl"
    leader, follower = hosts.start_ranks(line, line)
    wait_until(lambda: leader.out.count("\n") > 40 or leader.has_ended)
    leader.process.send_signal(signal.SIGINT)
    assert (leader.wait(60), follower.wait(60)) == (130, 0)
    count = len(json.loads(leader.out.splitlines()[-1])["tokens"]) + 30
    resumed = result("resume", saved, "-n", count)
    assert resumed["stats"]["reused_tokens"] > len(resumed["prompt_tokens"])
    assert resumed["tokens"] == result("run", *model, *asked(count), "-c", 1 << 16)["tokens"]


@pytest.mark.parametrize("other", ["file", "release"])
def test_a_rank_with_another_file_or_release_is_refused_by_name(hosts, model, small_path, other):
    if other == "file":
        follower, cause = (*FOLLOWER, "-m", small_path), f"its {small_path} is another model"
    else:
        newer = "from longdraft.runtime.storage import arithmetic; arithmetic.ARITHMETIC += 1; "
        newer += "from longdraft.cli.main import main; main()"
        follower, cause = (sys.executable, "-c", newer, "run", *RANK), f"and rank 0 runs {release()}"
    for job in hosts.start_ranks((*LONGDRAFT, "run", *model, *asked(5), *RANK), follower):
        assert job.wait(120) == 2
        assert re.search(rf"rank 1 \(host1\) is refused: .*{re.escape(cause)}", job.err)
        assert job.out == ""


def test_a_rank_with_its_own_copy_of_the_file_takes_the_rope_flags_of_rank_0(hosts, result, small_path, tmp_path):
    copy = shutil.copy(small_path, tmp_path)
    line = "run", "-m", small_path, "--backend", "cpu", "--rope-freq-base", 500, *asked(10)
    leader, _ = hosts.start_ranks((*LONGDRAFT, *line, *RANK, "--json"), (*FOLLOWER, "-m", copy))
    assert json.loads(leader.output())["tokens"] == result(*line)["tokens"]


def test_the_failure_of_rank_0_reaches_each_other_rank(hosts, tmp_path):
    line = *LONGDRAFT, "run", "-m", tmp_path / "missing.gguf", "-p", "a", *RANK
    leader, *followers = hosts.start_ranks(line, FOLLOWER, FOLLOWER)
    assert leader.wait(120) == 2
    for follower in followers:
        assert follower.wait(60) == 1 and re.search(r"rank 0 \(host0\) failed: .*missing.gguf", follower.err)


@pytest.mark.parametrize("stuck", [0, 1])
def test_a_load_that_hangs_ends_every_rank(hosts, model, stuck):
    planted = "import time; from longdraft.cli import app; from longdraft.cli.flags import ranks; "
    planted += "from longdraft.runtime.ranks import follower, ring_runner; "
    planted += "from longdraft.runtime.engine import model_runner as runner; ranks._SAVING_SECONDS = 0; "
    planted += "ring_runner.longest_load_seconds = lambda _: 3; "
    hang = "runner.load_stages = follower.load_stages = lambda *_: time.sleep(999); "
    lines = ("run", *model, *asked(5), *RANK, "--rank-timeout", 3), ("run", *RANK, "--rank-timeout", 3)
    codes = [f"{planted}{hang if rank == stuck else ''}app.main()" for rank in range(2)]
    jobs = hosts.start_ranks(*((sys.executable, "-c", code, *line) for code, line in zip(codes, lines, strict=True)))
    for job in jobs:
        assert job.wait(90) == 1 and "Loading the model did not finish in 3 seconds" in job.err, job.err
    assert "no password" in jobs[0].err


def test_inspect_plans_hosts_that_do_not_exist(result, model):
    plan = result("inspect", *model[:2], "--assume-hosts", "8G+4G,8G+4G", "-c", 1024)["plan"]
    assert {"CUDA0", "CUDA0@1"} <= set(re.findall(r"CUDA0(?:@1)?", json.dumps(plan)))


def test_distributed_without_torchrun_says_how_to_start(run_small):
    code, _, err = run_small("-p", "a", "--distributed")
    assert code == 2 and "needs torchrun" in err


def test_nothing_that_pickles_is_used_between_ranks():
    source = "".join(path.read_text() for path in Path("runtime/ranks").glob("*.py"))
    calls = set(re.findall(r"\bdist\.(\w+)", source))
    assert {"send", "recv"} <= calls
    assert not [call for call in calls if "object" in call]
    assert not re.search(r"import pickle|torch\.(save|load)", source)
