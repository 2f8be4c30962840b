"""The flags, in groups that commands share. Spellings, defaults and environment variables are llama.cpp's."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import typer


def flag(spellings: str, help: str, env: str | None = None, value: str = "N", **limits: Any) -> Any:
    envvar = env and f"LLAMA_ARG_{env}"
    return typer.Option(*spellings.split(), help=help, envvar=envvar, metavar=value, show_envvar=False, **limits)


@dataclass(frozen=True)
class ModelFlags:
    model: Annotated[Path | None, flag("-m --model", "A GGUF file.", "MODEL", "FILE")] = None
    hf_repo: Annotated[
        str | None, flag("-hf -hfr --hf-repo", "A model on the Hugging Face hub.", "HF_REPO", "REPO[:QUANT]")
    ] = None
    context: Annotated[
        int, flag("-c --ctx-size", "Tokens of context; 0 is the trained length.", "CTX_SIZE", min=0, max=1 << 24)
    ] = 0
    chunk: Annotated[int, flag("-ub --ubatch-size", "Prompt tokens per step.", "UBATCH", min=1, max=1 << 15)] = 512
    threads: Annotated[int, flag("-t --threads", "CPU threads; -1 is one per core.", "THREADS", min=-1, max=1024)] = -1
    backend: Annotated[
        Literal["auto", "cpu", "cuda", "reference"], flag("--backend", "auto, cpu, cuda or reference.", value="NAME")
    ] = "auto"
    disable_graphs: Annotated[bool, flag("--disable-graphs", "Run kernels one call at a time.")] = False


@dataclass(frozen=True)
class PromptFlags:
    prompt: Annotated[
        str | None, flag("-p --prompt", r"The prompt. Escapes such as \n are expanded.", value="TEXT")
    ] = None
    file: Annotated[Path | None, flag("-f --file", "Read the prompt from a UTF-8 file.", value="FILE")] = None
    system: Annotated[str | None, flag("-sys --system-prompt", "The system message.", value="TEXT")] = None
    raw: Annotated[bool, flag("-no-cnv --no-conversation", "Continue raw text, with no chat template.")] = False
    no_escape: Annotated[bool, flag("--no-escape", "Leave backslashes in -p and -r alone.")] = False


@dataclass(frozen=True)
class StopFlags:
    predict: Annotated[
        int, flag("-n --predict --n-predict", "Tokens to generate; -1 has no limit.", "N_PREDICT", min=-2)
    ] = -1
    stops: Annotated[list[str] | None, flag("-r --reverse-prompt", "Stop at this text. Repeatable.", value="TEXT")] = (
        None
    )
    ignore_eos: Annotated[bool, flag("--ignore-eos", "Never pick an end token.")] = False


@dataclass(frozen=True)
class SamplingFlags:
    """None leaves a setting to the model file, and then to the default that its help gives."""

    seed: Annotated[int, flag("-s --seed", "-1 picks one and reports it.", min=-1, max=2**32 - 1)] = -1
    temperature: Annotated[float | None, flag("--temp --temperature", "0 is greedy. Default 0.8.", "TEMPERATURE")] = (
        None
    )
    top_k: Annotated[int | None, flag("--top-k", "Keep this many tokens; 0 keeps all. Default 40.", "TOP_K")] = None
    top_p: Annotated[float | None, flag("--top-p", "Keep this much probability. Default 0.95.", "TOP_P")] = None
    min_p: Annotated[
        float | None, flag("--min-p", "Drop tokens below this share of the best one. Default 0.05.", "MIN_P")
    ] = None
    repeat_penalty: Annotated[
        float | None, flag("--repeat-penalty", "Scale recent tokens' logits down. Default 1.", "REPEAT_PENALTY")
    ] = None
    frequency_penalty: Annotated[
        float | None, flag("--frequency-penalty", "Subtract this per recent use. Default 0.", "FREQUENCY_PENALTY")
    ] = None
    presence_penalty: Annotated[
        float | None, flag("--presence-penalty", "Subtract this from recent tokens. Default 0.", "PRESENCE_PENALTY")
    ] = None
    repeat_last_n: Annotated[int | None, flag("--repeat-last-n", "Tokens that count as recent. Default 64.")] = None


@dataclass(frozen=True)
class DraftFlags:
    spec_types: Annotated[
        list[str] | None,
        flag("--spec-type", "none, ngram-simple or draft-simple; commas chain them.", "SPEC_TYPE", "TYPE"),
    ] = None
    draft_model: Annotated[
        Path | None, flag("-md --model-draft --spec-draft-model", "A GGUF draft model.", "SPEC_DRAFT_MODEL", "FILE")
    ] = None
    draft_repo: Annotated[
        str | None,
        flag(
            "-hfd -hfrd --hf-repo-draft --spec-draft-hf",
            "A draft model on the hub.",
            "SPEC_DRAFT_HF_REPO",
            "REPO[:QUANT]",
        ),
    ] = None
    longest: Annotated[
        int | None,
        flag("--spec-draft-n-max", "The longest draft. Default 3, or 15 for n-grams.", "SPEC_DRAFT_N_MAX", min=0),
    ] = None
    shortest: Annotated[
        int, flag("--spec-draft-n-min", "The shortest draft worth verifying.", "SPEC_DRAFT_N_MIN", min=0)
    ] = 0
    min_probability: Annotated[
        float,
        flag("--spec-draft-p-min --draft-p-min", "End a model's draft below this confidence.", "SPEC_DRAFT_P_MIN"),
    ] = 0
    ngram_size: Annotated[
        int, flag("--spec-ngram-simple-size-n", "The longest n-gram to look up.", min=1, max=1024)
    ] = 12


@dataclass(frozen=True)
class OutputFlags:
    json: Annotated[bool, flag("--json", "Print one JSON object instead of the text.")] = False
    verbose: Annotated[bool, flag("-v --verbose --log-verbose", "Show a traceback on errors.")] = False
