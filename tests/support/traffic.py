"""Random traffic for a scheduler: requests that arrive, share prefixes, draft and are cancelled."""

from collections import Counter
from dataclasses import dataclass, field, replace

import torch

from longdraft.runtime.backends.sizes import PAGE
from longdraft.runtime.drafters.settings import DraftSettings
from longdraft.runtime.generation.events import Failed, Finished, Token
from longdraft.runtime.generation.generation import Generation
from longdraft.runtime.generation.request_state import RequestState
from longdraft.runtime.generation.scheduler import Scheduler
from longdraft.runtime.request import Request
from tests.support.backends import same_bits
from tests.support.runs import GREEDY, NOISY, PENALIZED, SAMPLED, Run, ScriptedDrafter, generate


@dataclass(eq=False)
class Client:
    """One request, what it gives alone, and what it gives among the others."""

    prompt: list
    sampling: object
    alone: Run
    state: RequestState = None
    logits: dict = field(default_factory=dict)  # by position
    tokens: list = field(default_factory=list)
    finished: Finished = None

    def assert_as_alone(self):
        count = len(self.tokens) if self.finished.reason == "interrupt" else len(self.alone.tokens)
        assert self.tokens == self.alone.tokens[:count], "the tokens differ"
        if count:
            logits = torch.stack([self.logits[len(self.prompt) - 1 + i] for i in range(count)])
            assert same_bits(logits, self.alone.logits[:count]), "the logits differ"


def random_clients(runner, rng, count):
    """Many prompts end just before a page does, so that their replies need another."""
    clients = []
    for _ in range(count):
        length = int(
            rng.choice([rng.integers(1, 60), rng.integers(PAGE - 50, PAGE - 17), rng.integers(PAGE, 2 * PAGE)])
        )
        prompt = rng.integers(3, 260, length).tolist()
        if clients and rng.random() < 0.6:
            other = clients[-int(rng.integers(1, min(len(clients), 3) + 1))]
            fork, branch = other.prompt, other.prompt[: rng.integers(len(other.prompt))] + prompt[:30]
            next_turn = (other.prompt + other.alone.tokens)[: 2 * PAGE] + prompt[:9]
            prompt = [fork, branch, next_turn][rng.integers(3)]
        sampling = [GREEDY, SAMPLED, PENALIZED, NOISY, NOISY][rng.integers(5)]
        sampling = replace(sampling, seed=int(rng.integers(1000)))
        clients.append(Client(prompt, sampling, generate(runner, prompt, sampling, int(rng.integers(20, 70)))))
    return clients


def forked_clients(runner, rng, count):
    """They have one prompt of more than a page, so they share a page if they run together."""
    prompt = rng.integers(3, 260, PAGE + 20).tolist()
    samplings = [replace(NOISY, seed=seed) for seed in range(count)]
    return [Client(prompt, sampling, generate(runner, prompt, sampling, 20)) for sampling in samplings]


class Traffic:
    """`events` counts what has happened."""

    def __init__(self, runner, draft_model, rng, scheduler_class=Scheduler):
        self.events = Counter()
        self.most_decoding = 0
        self._runner, self._rng = runner, rng
        self._scheduler = scheduler_class(runner, draft_model)
        self._model_guesses = 4 if draft_model else 0
        self._clients = []
        self._step = []
        rng.shuffle(self._scheduler.pool.tree._untouched)
        runner.saw = self._saw

    def serve(self, clients, arrival=0.3):
        """`arrival` is the chance that one more request arrives before a step."""
        rng, arriving = self._rng, list(clients)
        while arriving or self._scheduler.has_work:
            while arriving and rng.random() < arrival:
                self._submit(arriving.pop(0))
            if self._clients and rng.random() < 0.03:
                self._cancel(int(rng.integers(len(self._clients))))
            self._step = []
            for number, event in self._scheduler.step():
                self._take(self._clients[number], event)
            self._count_step()
        pool = self._scheduler.pool
        assert pool.tree.available == self._runner.settings.pages, "a page is still held"

    def _submit(self, client):
        rng, count = self._rng, len(client.alone.tokens)
        script = [(length, int(rng.integers(length + 1))) for length in rng.integers(0, 9, count).tolist()]
        choices = [
            (DraftSettings(), None),
            (DraftSettings(ngram=15), ScriptedDrafter(client.prompt + client.alone.tokens, script)),
            (DraftSettings(ngram=3, ngram_size=1, model=self._model_guesses), None),
            (DraftSettings(ngram=15, model=self._model_guesses, tunes=True), None),
        ]
        generation = Generation(Request(client.prompt, client.sampling, count), self._runner.context, b"<%d>".__mod__)
        client.state = RequestState(generation, *choices[rng.integers(len(choices))])
        self._scheduler.submit(len(self._clients), client.state)
        self._clients.append(client)

    def _cancel(self, number):
        client = self._clients[number]
        if not client.finished:
            self.events["a running request is cancelled"] += client.state.is_running
        self._scheduler.cancel(number)

    def _saw(self, rows, logits):
        running = [client for client in self._clients if client.state.is_running and not client.finished]
        (client,) = [client for client in running if client.state.sequence.slot == rows.slot]
        client.logits |= logits
        self._step.append((rows, client.state.needs_prefill))
        self.events["a page has two holders"] += any(page.holders > 1 for page in client.state.sequence.pages)
        self.events["pages are out of order"] += rows.pages != sorted(rows.pages)

    def _count_step(self):
        decoding = [rows for rows, is_prefill in self._step if not is_prefill]
        self.most_decoding = max(self.most_decoding, len(decoding))
        self.events["a prompt is read while others decode"] += 0 < len(decoding) < len(self._step)
        self.events["two drafts are in one step"] += sum(len(rows.ids) > 1 for rows in decoding) > 1

    def _take(self, client, event):
        if isinstance(event, Failed):
            raise event.error
        if isinstance(event, Token):
            client.tokens.append(event.id)
        elif isinstance(event, Finished):
            client.finished, stats = event, event.stats
            self.events["a guess is accepted"] += stats.accepted
            self.events["a guess is rejected"] += stats.drafted - stats.accepted
            self.events["a request is pre-empted"] += stats.preemptions
            self.events["a prefix ends inside a page"] += stats.reused_tokens % PAGE > 1
