"""A server keeps what it has prefilled, through hang-ups and subagents, and within --cache-ram."""

import random
import re
from itertools import islice

import pytest

from tests.support import tiny
from tests.support.servers import NOISY, Server, wait_until

SNAPSHOT_FAMILIES = ["qwen35moe", "gemma4", "gpt-oss", "deepseek4"]


def tokens(seed, count):
    return random.Random(seed).choices(range(5, 200), k=count)


def complete(server, prompt, count=20):
    """Return the reply's tokens, and how many of the prompt's were cached."""
    reply = server.post("/completion", prompt=prompt, n_predict=count, seed=1, return_tokens=True, **NOISY)
    return reply["tokens"], reply["timings"]["cache_n"]


def serving(folder, family, *flags):
    return Server("-m", tiny.model(folder, family, ("Q8_0",)).path, "--no-disk-cache", *flags)


@pytest.mark.parametrize("family", SNAPSHOT_FAMILIES)
def test_after_a_hang_up_a_retry_reuses_all_but_the_last_chunks(family, tmp_path):
    prompt = tokens(0, 200_000)
    with serving(tmp_path, family, "-c", 1 << 18, "-np", 2, "--sse-ping-interval", 0.02) as server:

        def counts_at_a_hang_up(least):
            """Of all prompt tokens so far: those that were prefilled, and those that were cached."""
            with server.http.stream("POST", "/completion", json={"prompt": prompt, "stream": True}):
                wait_until(lambda: server.metric("prompt_tokens_total") >= least)
            server.wait_until_idle()
            return server.metric("prompt_tokens_total"), server.metric("prompt_tokens_cached_total")

        prefilled, _ = counts_at_a_hang_up(6000)
        _, cached = counts_at_a_hang_up(prefilled + 1)
        assert cached >= prefilled - 4 * 512
        shorter = prompt[: int(prefilled) + 4000]
        ids, reused = complete(server, shorter)
        alone = server.post(
            "/completion", prompt=shorter, n_predict=20, seed=1, return_tokens=True, cache_prompt=False, **NOISY
        )
        assert ids == alone["tokens"] and alone["timings"]["cache_n"] == 0


@pytest.mark.parametrize(
    ("family", "slots", "keeps_replies"),
    [
        *(("qwen35moe", slots, keeps_replies) for slots in (1, 2) for keeps_replies in (False, True)),
        *((family, 2, False) for family in ("gemma4", "deepseek4")),
        ("qwen3", 1, False),
    ],
)
def test_a_main_history_survives_200_turns_of_subagents(family, slots, keeps_replies, tmp_path):
    def converse(history, turns, seed):
        for turn in range(turns):
            reply, cached = complete(server, history)
            yield len(history), cached
            history += (reply if keeps_replies else tokens(f"{seed} {turn}", 20)) + tokens(f"{turn} {seed}", 30)

    with serving(tmp_path, family, "-c", 8192, "-np", slots) as server:
        main = converse(tokens("main", 1700), 5, "main")
        *_, (length, _) = islice(main, 4)
        for subagent, turns in enumerate([100, 40, 20, 20, 5, 5, 5, 5]):
            counts = list(converse(tokens(subagent, 500), turns, subagent))
            assert all(cached >= before for (before, _), (_, cached) in zip(counts, counts[1:], strict=False))
        assert next(main)[1] >= length


@pytest.mark.parametrize(("mebibytes", "kept"), [(0, 1), (1, 1), (5, 3), (-1, 8)])
def test_cache_ram_bounds_the_earlier_prompts(small_path, mebibytes, kept):
    """A page of this model has 128 KiB, and each prompt fills 16 of them."""
    with Server("-m", small_path, "--no-disk-cache", "-c", 4096, "-np", 1, "-cram", mebibytes) as server:
        prompts = [tokens(seed, 4000) for seed in range(8)]
        for prompt in prompts:
            complete(server, prompt, 1)
        assert sum(complete(server, prompt, 1)[1] == 3999 for prompt in reversed(prompts)) == kept


def test_the_metrics_move_during_a_reply_and_the_log_has_times_and_rates(small_path):
    with Server("-m", small_path, "-c", 500_000) as server:
        stream = server.events("/completion", prompt="a", **NOISY)
        next(stream)
        names = "tokens_predicted_total", "tokens_predicted_seconds_total"
        before = {name: server.metric(name) for name in names}
        wait_until(lambda: all(server.metric(name) > before[name] for name in names))
        assert server.metric("requests_processing") == 1
        stream.close()
        complete(server, tokens(0, 40))
        line = wait_until(lambda: [line for line in server.log.splitlines() if "20 generated" in line])[0]
    assert re.match(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d /completion", line) and line.count("tokens/s") == 2
