"""Settles what the draft flags mean together, before anything is loaded."""

from cli.flags import DraftFlags
from cli.messages import note
from gguf_loader.errors import BadInput

NGRAM, MODEL, MTP = "ngram-simple", "draft-simple", "draft-mtp"
LONGEST_DRAFT = 15
_DEFAULT_LONGEST = {NGRAM: LONGEST_DRAFT, MODEL: 3, MTP: 3}  # in the order in which they are tried


def _our_name(name: str) -> str:
    if name in ("ngram-map-k", "ngram-map-k4v", "ngram-mod", "ngram-cache"):
        note(f"--spec-type {name} uses the one n-gram drafter, {NGRAM}")
        return NGRAM
    name = MTP if name == "mtp" else name
    if name not in ("none", *_DEFAULT_LONGEST):
        raise BadInput(f"--spec-type {name!r} is not supported. Choose none, {NGRAM} or {MODEL}.")
    return name


def plan_drafts(flags: DraftFlags) -> dict[str, int]:
    """Return the draft types to use, in order, each with its longest draft."""
    has_model = bool(flags.draft_model or flags.draft_repo)
    named = {NGRAM} if flags.spec_default else set()
    for listed in flags.spec_types or [MODEL if has_model else "none"]:
        names = {_our_name(name.strip()) for name in listed.split(",")}
        named |= set() if "none" in names else names
    if MODEL in named and not has_model:
        raise BadInput(f"--spec-type {MODEL} needs a draft model. Name one with -md or -hfd.")
    if not 0 <= flags.min_probability <= 1:
        raise BadInput(f"--spec-draft-p-min must be from 0 to 1, but it is {flags.min_probability}.")

    if (flags.longest or 0) > LONGEST_DRAFT and named:
        note(f"--spec-draft-n-max {flags.longest} is cut to {LONGEST_DRAFT}")
    plan = {
        name: default if flags.longest is None else min(flags.longest, LONGEST_DRAFT)
        for name, default in _DEFAULT_LONGEST.items()
        if name in named
    }
    if plan and flags.shortest > max(plan.values()):
        note(f"--spec-draft-n-min {flags.shortest} is above the longest draft, so nothing will be drafted")
    idle = {
        "the draft model": has_model and MODEL not in plan,
        "placing the draft model": (flags.draft_devices or flags.draft_gpu_layers != "auto") and MODEL not in plan,
        "the draft model's cache type": {flags.draft_key_type, flags.draft_value_type} != {"f16"} and MODEL not in plan,
        "--spec-draft-p-min": flags.min_probability and MODEL not in plan,
        "--spec-ngram-simple-size-n": flags.ngram_size != DraftFlags.ngram_size and NGRAM not in plan,
        "--spec-draft-n-max": flags.longest is not None and not plan,
        "--spec-draft-n-min": flags.shortest and not plan,
    }
    for name in filter(idle.__getitem__, idle):
        note(f"{name} has no effect with --spec-type {','.join(plan) or 'none'}")
    return plan
