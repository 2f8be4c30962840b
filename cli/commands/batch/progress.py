"""The bar of a batch: the items that are done, the time left, and the total speed."""

import time

from longdraft.runtime.batch.feeder import Answer
from longdraft.runtime.progress_bars import progress_bar


class BatchProgress:
    def __init__(self, count: int) -> None:
        self._bar = progress_bar("batch", count, "item", delay=0, miniters=0, smoothing=0)
        self._start = time.monotonic()
        self._tokens = 0

    def count_tokens(self, count: int) -> None:
        self._tokens += count
        self._update(0)

    def count_answer(self, answer: Answer) -> None:
        if answer.place:  # a replica on Ray reports its tokens only with the answer
            self._tokens += sum(len(reply.get("tokens", ())) for reply in answer.replies)
        self._update(1)

    def close(self) -> None:
        self._bar.close()

    def _update(self, items: int) -> None:
        if not self._bar.disable:
            self._bar.set_postfix_str(f"{self._tokens / (time.monotonic() - self._start):,.0f} tokens/s", refresh=False)
            self._bar.update(items)
