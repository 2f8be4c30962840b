"""Shows how far a reply has got, while there is no text to watch."""

from tqdm import tqdm

from longdraft.runtime.generation.events import Event, PromptProgress, Token
from longdraft.runtime.progress_bars import progress_bar

_LONG_PROMPT = 64  # tokens that are left to read. Their bar appears at once, since the first step may take long.
_LONG_REPLY_SECONDS = 1


class ReplyProgress:
    def __init__(self) -> None:
        self._prompt: tqdm | None = None
        self._reply: tqdm | None = None
        self._tokens = 0
        self._acceptance = ""

    def show(self, event: Event, is_text_hidden: bool) -> None:
        """With `is_text_hidden`, the terminal does not get the reply's text, so a count of tokens stands in for it."""
        if isinstance(event, PromptProgress) and not self._tokens:  # later, it would be drawn over the text
            self._show_prompt(event)
            return
        if self._prompt is not None:
            self._prompt.close()
            self._prompt = None
        if isinstance(event, Token):
            self._tokens = event.index + 1
            if event.acceptance is not None:
                self._acceptance = f"{event.acceptance:.0%} accepted"
            if is_text_hidden:
                self._show_reply()

    def close(self) -> None:
        for bar in (self._prompt, self._reply):
            if bar is not None:
                bar.close()
        self._prompt = self._reply = None

    def _show_prompt(self, event: PromptProgress) -> None:
        if self._prompt is None:
            delay = 0 if event.total - event.tokens_read > _LONG_PROMPT else None
            self._prompt = progress_bar("reading the prompt", event.total, "token", delay, initial=event.tokens_read)
        self._prompt.update(event.tokens_read - self._prompt.n)

    def _show_reply(self) -> None:
        if self._reply is None:
            layout = "{n:,} tokens, {rate_noinv_fmt}{postfix}"
            self._reply = progress_bar("", None, "", _LONG_REPLY_SECONDS, bar_format=layout, miniters=1, smoothing=0.05)
        self._reply.set_postfix_str(self._acceptance, refresh=False)
        self._reply.update(self._tokens - self._reply.n)
