"""llama.cpp's flags that longdraft does not act on, and what happens when one is given.

A flag that could change the text is refused, unless its value turns it off. Any other gets a note.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

ON, OFF, AUTO = ("on", "enabled", "true", "1"), ("off", "disabled", "false", "0"), ("auto", "-1")

Outcome = Literal["obeyed", "noted", "refused"]


@dataclass(frozen=True)
class OtherFlag:
    """`spelled` lists the spellings, then `=` if a value follows, then `$NAME` for the variable LLAMA_ARG_NAME."""

    spelled: str
    outcome: Outcome
    reason: str
    harmless: Callable[[str], bool] | None = None  # tells the values that ask for what happens anyway

    @property
    def spellings(self) -> list[str]:
        return [word for word in self.spelled.split() if word.startswith("-")]

    @property
    def takes_value(self) -> bool:
        return "=" in self.spelled.split()

    @property
    def variable(self) -> str | None:
        return self.spelled.partition("$")[2] or None

    def outcome_for(self, value: str) -> Outcome:
        return "obeyed" if self.harmless and self.harmless(value) else self.outcome


def each_flag(outcome: Outcome, reason: str, *flags: str) -> list[OtherFlag]:
    return [OtherFlag(spelled, outcome, reason) for spelled in flags]


def _number(test: Callable[[float], bool]) -> Callable[[str], bool]:
    return lambda value: bool(re.fullmatch(r"-?(\d+\.?\d*|\.\d+)", value)) and test(float(value))


def _our_order(value: str) -> bool:
    """The other samplers are off, so they may stand anywhere."""
    letters = {"penalties": "e", "top_k": "k", "top_p": "p", "min_p": "m", "temperature": "t", "temp": "t"}
    letters["dry"] = "d"
    names = value.replace("-", "_").split(";")
    chain = [letters.get(name, "") for name in names] if len(names) > 1 or names[0] in letters else value
    return "".join(letter for letter in chain if letter in letters.values()) in ("ekpmt", "edkpmt")


_NO_SAMPLER = "this sampler is not supported"
_FOR_CHAT = "it belongs to `longdraft chat`"
_ZERO = _number(lambda x: x == 0)

# fmt: off
OTHER_FLAGS = [
    *each_flag("obeyed", "it is how `run` always works",
               "-st --single-turn", "--no-context-shift", "-kvo --kv-offload $KV_OFFLOAD", "--no-display-prompt",
               "--show-timings"),
    *each_flag("noted", "weights are always repacked into memory",
               "-lm --load-mode = $LOAD_MODE", "--mmap", "--no-mmap", "--mlock", "--numa ="),
    *each_flag("noted", "every step's logits are checked instead", "--check-tensors"),
    *each_flag("noted", "attention is always fused", "-fa --flash-attn = $FLASH_ATTN"),
    *each_flag("noted", "-t sets the threads for all work", "-tb --threads-batch =", "-td --threads-draft ="),
    *each_flag("noted", "it belongs to `longdraft serve`",
               "--host = $HOST", "--port = $PORT", "-a --alias = $ALIAS", "--api-key =",
               "-cb --cont-batching", "--metrics", "--no-webui", "-kvu --kv-unified", "-cram --cache-ram =",
               "--cache-reuse ="),
    *each_flag("noted", "this command runs one sequence; `batch` and `serve` run many", "-np --parallel = $N_PARALLEL"),
    *each_flag("noted", "only text models are loaded", "--no-mmproj"),
    *each_flag("noted", "the context never shifts", "--keep ="),
    *each_flag("noted", "its sampler is off",
               "--xtc-threshold =", "--dynatemp-exp =", "--mirostat-lr =", "--mirostat-ent ="),
    *each_flag("noted", "a draft is one line of tokens, picked with the target's random numbers",
               "--spec-draft-p-split --draft-p-split = $SPEC_DRAFT_P_SPLIT",
               "--spec-draft-sampling = $SPEC_DRAFT_SAMPLING"),
    *each_flag("noted", "--spec-ngram-simple-size-n and --spec-draft-n-max set up the one n-gram drafter",
               "--spec-ngram-simple-size-m =", "--spec-ngram-simple-min-hits =",
               *(f"--spec-ngram-{kind}-{key} =" for kind in ("map-k", "map-k4v")
                 for key in ("size-n", "size-m", "min-hits")),
               *(f"--spec-ngram-mod-{key} =" for key in ("n-match", "n-min", "n-max"))),
    *each_flag("noted", "templates always use Jinja", "--jinja $JINJA", "--no-jinja"),
    *each_flag("noted", _FOR_CHAT, "-mli --multiline-input"),
    *each_flag("noted", "this command has no chat history", "--reasoning-preserve", "--no-reasoning-preserve"),
    *each_flag("noted", "a chat edits lines only on a terminal", "--simple-io"),
    *each_flag("noted", "stdout holds only the reply, and stderr a summary",
               "--display-prompt", "--no-show-timings", "-co --color =", "--log-disable"),
    *each_flag("noted", "steps are always prepared at start-up", "--warmup", "--no-warmup"),
    *each_flag("refused", "the context never shifts; raise -c", "--context-shift $CONTEXT_SHIFT"),
    *each_flag("refused", "a cache stays with its layer; lower -ngl", "-nkvo --no-kv-offload"),
    *each_flag("refused", "it is now --spec-draft-n-max", "--draft --draft-n --draft-max ="),
    *each_flag("refused", "it is now --spec-draft-n-min", "--draft-min --draft-n-min ="),
    *each_flag("refused", "it is now --spec-ngram-simple-size-n", "--spec-ngram-size-n ="),
    *each_flag("refused", "it is now --spec-ngram-simple-size-m", "--spec-ngram-size-m ="),
    *each_flag("refused", "it is now --spec-ngram-simple-min-hits", "--spec-ngram-min-hits ="),
    *each_flag("refused", "a prompt is UTF-8 text; use -f", "-bf --binary-file ="),
    *each_flag("refused", _FOR_CHAT,
               "-cnv --conversation", "-i --interactive", "-if --interactive-first"),
    *each_flag("refused", "the chat template frames each message", "--in-prefix =", "--in-suffix ="),
    *each_flag("refused", "control tokens are not printed; --json has their ids", "-sp --special"),
    *each_flag("refused", "redirect stdout instead", "-o --output --output-file ="),
    OtherFlag("--samplers =", "refused", "the order is penalties;dry;top_k;top_p;min_p;temperature", _our_order),
    OtherFlag("--sampler-seq --sampling-seq =", "refused", "the order is edkpmt", _our_order),
    OtherFlag("--typical --typical-p =", "refused", _NO_SAMPLER, _number(lambda x: x >= 1)),
    OtherFlag("--top-nsigma --top-n-sigma =", "refused", _NO_SAMPLER, _number(lambda x: x <= 0)),
    *(OtherFlag(f"{name} =", "refused", _NO_SAMPLER, _ZERO)
      for name in ("--xtc-probability", "--dynatemp-range", "--mirostat")),
]
# fmt: on

OTHER_VARIABLES = {"GGML_CUDA_GRAPH_OPT": "there is no graph optimizer to turn on"}
