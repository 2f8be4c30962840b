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


def _for_each_pool(name: str) -> list[str]:
    """llama.cpp sets up threads for decoding and for prompts, for the target and for the draft model."""
    names = name, f"{name}-batch"
    return [spelled for each in names for spelled in (f"--{each} =", f"--{each}-draft --spec-draft-{each} =")]


_TEXT_ONLY = "only text models are loaded"
_NO_SELF_EXTEND = "Self-Extend is not supported; --rope-scaling stretches the context"
_NO_SAMPLER = "this sampler is not supported"
_FOR_CHAT = "it belongs to `longdraft chat`"
_ZERO = _number(lambda x: x == 0)

# fmt: off
OTHER_FLAGS = [
    *each_flag("obeyed", "it is how `run` always works",
               "-st --single-turn", "-kvo --kv-offload $KV_OFFLOAD", "--no-display-prompt",
               "--show-timings $SHOW_TIMINGS", "--no-skip-chat-parsing"),
    *each_flag("noted", "weights are always repacked, and only --no-mmap changes where they are kept",
               "-lm --load-mode = $LOAD_MODE", "--mlock",
               "--repack $REPACK", "-nr --no-repack", "--no-host $NO_HOST", "-lzm --lazy-mode = $LAZY_MODE",
               "-dio --direct-io", "-ndio --no-direct-io"),
    *each_flag("noted", "threads and weights are always placed by NUMA node", "--numa = $NUMA"),
    *each_flag("noted", "every step's logits are checked instead", "--check-tensors"),
    *each_flag("noted", "attention is always fused", "-fa --flash-attn = $FLASH_ATTN"),
    *each_flag("noted", "-t sets the threads for all work", "-tb --threads-batch =",
               "-td --threads-draft --spec-draft-threads =", "-tbd --threads-batch-draft --spec-draft-threads-batch ="),
    *each_flag("noted", "longdraft chooses the cores; limit them with taskset",
               "-C --cpu-mask =", "-Cr --cpu-range =", "-Cb --cpu-mask-batch =", "-Crb --cpu-range-batch =",
               "-Cd --cpu-mask-draft --spec-draft-cpu-mask =", "-Crd --cpu-range-draft --spec-draft-cpu-range =",
               "-Cbd --cpu-mask-batch-draft --spec-draft-cpu-mask-batch =",
               "-Crbd --cpu-range-batch-draft --spec-draft-cpu-range-batch =", *_for_each_pool("cpu-strict")),
    *each_flag("noted", "threads keep the priority of the process; start longdraft with nice", *_for_each_pool("prio")),
    *each_flag("noted", "the way that threads wait for work is fixed", *_for_each_pool("poll")),
    *each_flag("noted", "longdraft manages the cache and its snapshots itself",
               "--swa-full $SWA_FULL", "-ctxcp --ctx-checkpoints --swa-checkpoints = $CTX_CHECKPOINTS",
               "-dt --defrag-thold = $DEFRAG_THOLD"),
    *each_flag("noted", "tokens are always picked on the device that holds the logits",
               "-bs --backend-sampling $BACKEND_SAMPLING", "--spec-draft-backend-sampling $SPEC_DRAFT_BACKEND_SAMPLING",
               "--no-spec-draft-backend-sampling"),
    *each_flag("noted", "-ub sets the prompt tokens in a step for both models",
               "--spec-draft-n-ubatch = $SPEC_DRAFT_N_UBATCH"),
    *each_flag("noted", "the CPU computes each expert that the cache lacks; --moe-cache-mib sizes the cache",
               "--moe-cache-cpu-share = $MOE_CACHE_CPU_SHARE"),
    *each_flag("noted", "only experts can leave their layer; lower -ngl", "-ncffn --n-cpu-ffn = $N_CPU_FFN"),
    *each_flag("noted", "--distributed splits a model over hosts", "--rpc = $RPC"),
    *each_flag("noted", "it belongs to `longdraft serve`",
               "--host = $HOST", "--port = $PORT", "-a --alias = $ALIAS", "--api-key =",
               "-cb --cont-batching", "--metrics", "--no-webui", "-kvu --kv-unified", "-cram --cache-ram =",
               "--cache-reuse ="),
    *each_flag("noted", "this command runs one sequence; `batch` and `serve` run many", "-np --parallel = $N_PARALLEL"),
    *each_flag("noted", _TEXT_ONLY,
               "--no-mmproj --no-mmproj-auto", "--mmproj-auto $MMPROJ_AUTO", "-mm --mmproj = $MMPROJ",
               "-mmu --mmproj-url = $MMPROJ_URL", "--mmproj-offload $MMPROJ_OFFLOAD", "--no-mmproj-offload",
               "-mmdev --mmproj-device =", "--image-min-tokens = $IMAGE_MIN_TOKENS",
               "--image-max-tokens = $IMAGE_MAX_TOKENS", "--video-fps = $VIDEO_FPS",
               "--video-timestamp-interval = $VIDEO_TIMESTAMP_INTERVAL", "--video-ffmpeg-dir = $VIDEO_FFMPEG_DIR"),
    *each_flag("noted", "its sampler is off",
               "--xtc-threshold =", "--dynatemp-exp =", "--mirostat-lr =", "--mirostat-ent =",
               "--adaptive-decay ="),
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
               "--display-prompt", "--no-show-timings", "-co --color =", "--log-disable",
               "--perf $PERF", "--no-perf", "-ptc --print-token-count ="),
    *each_flag("noted", "there is no log; notes and errors go to stderr",
               "--log-file = $LOG_FILE", "--log-colors = $LOG_COLORS", "--log-jsonl $LOG_JSONL", "--no-log-jsonl",
               "--log-prefix $LOG_PREFIX", "--no-log-prefix", "--log-timestamps $LOG_TIMESTAMPS", "--no-log-timestamps",
               "-lv --verbosity --log-verbosity = $LOG_VERBOSITY"),
    *each_flag("noted", "--json has the prompt's tokens", "--verbose-prompt", "--log-prompts-dir ="),
    *each_flag("noted", _NO_SELF_EXTEND, "-gaw --grp-attn-w = $GRP_ATTN_W"),
    *each_flag("noted", "steps are always prepared at start-up", "--warmup", "--no-warmup"),
    *each_flag("refused", "a cache stays with its layer; lower -ngl", "-nkvo --no-kv-offload"),
    *each_flag("refused", "it is now --spec-draft-n-max", "--draft --draft-n --draft-max = $DRAFT_MAX"),
    *each_flag("refused", "it is now --spec-draft-n-min", "--draft-min --draft-n-min = $DRAFT_MIN"),
    *each_flag("refused", "it is now --spec-ngram-simple-size-n", "--spec-ngram-size-n ="),
    *each_flag("refused", "it is now --spec-ngram-simple-size-m", "--spec-ngram-size-m ="),
    *each_flag("refused", "it is now --spec-ngram-simple-min-hits", "--spec-ngram-min-hits ="),
    *each_flag("refused", "a prompt is UTF-8 text; use -f", "-bf --binary-file ="),
    *each_flag("refused", _FOR_CHAT,
               "-cnv --conversation", "-i --interactive", "-if --interactive-first"),
    *each_flag("refused", "the chat template frames each message", "--in-prefix =", "--in-suffix =", "--in-prefix-bos"),
    *each_flag("refused", "control tokens are not printed; --json has their ids", "-sp --special"),
    *each_flag("refused", "redirect stdout instead", "-o --output --output-file ="),
    *each_flag("refused", _TEXT_ONLY, "--image --audio --video ="),
    *each_flag("refused", "control vectors are not supported",
               "--control-vector =", "--control-vector-scaled =", "--control-vector-layer-range ="),
    *each_flag("refused", "name a repository with -hf, or download the file and name it with -m",
               "-mu --model-url =", "-dr --docker-repo ="),
    *each_flag("refused", "no model is built in; name one with -hf, or write a --preset",
               "--gpt-oss-20b-default", "--gpt-oss-120b-default", "--vision-gemma-4b-default",
               "--vision-gemma-12b-default"),
    *each_flag("refused", "every draft is verified; `longdraft bench` measures drafts",
               "--spec-synth-len = $SPEC_SYNTH_LEN", "--spec-synth-rates = $SPEC_SYNTH_RATES"),
    *each_flag("refused", "tool calls are always parsed; --reasoning-format none leaves thoughts in the answer",
               "--skip-chat-parsing $SKIP_CHAT_PARSING"),
    *each_flag("refused", "longdraft loads the model itself, and is no client of a server", "--server-base ="),
    *each_flag("refused", "run `longdraft --version` with no other flag", "--version"),
    *each_flag("refused", "`longdraft models` lists the downloaded models", "-cl --cache-list"),
    *each_flag("refused", "use --show-completion or --install-completion", "--completion-bash"),
    OtherFlag("-gan --grp-attn-n = $GRP_ATTN_N", "refused", _NO_SELF_EXTEND, _number(lambda x: x == 1)),
    OtherFlag("--adaptive-target =", "refused", _NO_SAMPLER, _number(lambda x: x < 0)),
    OtherFlag("--samplers =", "refused", "the order is penalties;dry;top_k;top_p;min_p;temperature", _our_order),
    OtherFlag("--sampler-seq --sampling-seq =", "refused", "the order is edkpmt", _our_order),
    OtherFlag("--typical --typical-p =", "refused", _NO_SAMPLER, _number(lambda x: x >= 1)),
    OtherFlag("--top-nsigma --top-n-sigma =", "refused", _NO_SAMPLER, _number(lambda x: x <= 0)),
    *(OtherFlag(f"{name} =", "refused", _NO_SAMPLER, _ZERO)
      for name in ("--xtc-probability", "--dynatemp-range", "--mirostat")),
]
# fmt: on

OTHER_VARIABLES = {"GGML_CUDA_GRAPH_OPT": "there is no graph optimizer to turn on"}
