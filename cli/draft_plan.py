"""Settles what the draft flags mean together, before anything is loaded."""

from dataclasses import dataclass, replace
from pathlib import Path

from cli.flags import DraftFlags, ModelFlags
from cli.messages import note
from cli.models import fetch, fetch_drafter
from gguf_loader.errors import BadInput
from gguf_loader.model_file import ModelFile
from gguf_loader.vocabulary import check_same_vocabulary
from runtime.drafters.settings import DraftSettings
from runtime.execution.planner import PlanRequest, make_plan
from runtime.models.dflash import DFlash
from runtime.models.draft_head import DraftHead
from runtime.models.model import Model
from runtime.models.mtp import Mtp
from runtime.models.sidecars import DFLASH, DSPARK, MTP, has_mtp_head, refuse_foreign_drafter, sidecar_kind

AUTO, NGRAM, MODEL = "auto", "ngram-simple", "draft-simple"
LONGEST_DRAFT, _USUAL_DRAFT = 15, 3
_KINDS = AUTO, NGRAM, MODEL, MTP, DFLASH, DSPARK  # in the order in which they are tried


@dataclass(frozen=True)
class DrafterChoice:
    drafting: DraftSettings
    model: Model | None
    kind: str | None  # of the model
    is_optional: bool = False  # whether no flag insists on it


def _our_name(name: str) -> str:
    if name in ("ngram-map-k", "ngram-map-k4v", "ngram-mod", "ngram-cache"):
        note(f"--spec-type {name} uses the one n-gram drafter, {NGRAM}")
        return NGRAM
    name = f"draft-{name}" if f"draft-{name}" in _KINDS else name
    if name not in ("none", *_KINDS):
        raise BadInput(f"--spec-type {name!r} is not supported. Choose from: none, {', '.join(_KINDS)}.")
    return name


def named_kinds(flags: DraftFlags) -> list[str]:
    """The values of --spec-type, in order. All that the flags alone can show to be wrong is refused here."""
    named = ({NGRAM} if flags.spec_default else set()) if flags.spec_types else {AUTO}
    for listed in flags.spec_types or ():
        names = {_our_name(name.strip()) for name in listed.split(",")}
        named |= set() if "none" in names else names
    if len(weighty := named - {AUTO, NGRAM}) > 1:
        raise BadInput(f"--spec-type names {' and '.join(sorted(weighty))}. Keep one of them; n-grams can join any.")
    if MODEL in named and not (flags.draft_model or flags.draft_repo):
        raise BadInput(f"--spec-type {MODEL} needs a draft model. Name one with -md or -hfd.")
    if not 0 <= flags.min_probability <= 1:
        raise BadInput(f"--spec-draft-p-min must be from 0 to 1, but it is {flags.min_probability}.")
    return [kind for kind in _KINDS if kind in named]


def plan_drafts(target: Model, kinds: list[str], flags: DraftFlags, hub: ModelFlags) -> DrafterChoice:
    kind, model = next((kind for kind in kinds if kind not in (AUTO, NGRAM)), None), None
    is_optional = not kind and not flags.draft_devices
    if kind or (AUTO in kinds and (flags.draft_model or flags.draft_repo)):
        path = _drafter_path(target, kind, flags, hub)
        kind, model = _open(target, kind, ModelFile.open(path)) if path else (MTP, Mtp.attach(target.file, target))
    elif AUTO in kinds and has_mtp_head(target.file) and flags.longest != 0:
        try:
            kind, model = MTP, Mtp.attach(target.file, target)
            _ = model.units
        except BadInput as error:
            kind, model = None, None
            note(f"the model's MTP head is not used: {error}")
    _note_idle_flags(flags, kinds, bool(model))
    return DrafterChoice(_drafting(flags, kinds, model), model, kind, is_optional)


def redrafted(drafts: DrafterChoice, flags: DraftFlags) -> DrafterChoice:
    """With other flags, and the model that is loaded."""
    kinds = named_kinds(flags)
    if missing := set(kinds) - {AUTO, NGRAM, drafts.kind}:
        raise BadInput(f"No {missing.pop()} drafter is loaded. Start again with that --spec-type.")
    return replace(drafts, drafting=_drafting(flags, kinds, drafts.model if {AUTO, drafts.kind} & {*kinds} else None))


def _drafting(flags: DraftFlags, kinds: list[str], model: Model | None) -> DraftSettings:
    most, tunes = model.longest if isinstance(model, DraftHead) else LONGEST_DRAFT, AUTO in kinds
    if kinds and (flags.longest or 0) > most:
        note(f"--spec-draft-n-max {flags.longest} is cut to {most}")
    if isinstance(model, DraftHead) and flags.min_probability and not model.has_confidence:
        raise BadInput(f"--spec-draft-p-min needs a confidence head, and {model.file.path} has none. Leave it out.")
    ceiling = LONGEST_DRAFT if flags.longest is None else min(flags.longest, LONGEST_DRAFT)
    by_ngrams = ceiling * (tunes or NGRAM in kinds)
    by_model = min(_USUAL_DRAFT if flags.longest is None and not tunes else ceiling, most) * bool(model)
    if kinds and flags.shortest > max(by_ngrams, by_model):
        note(f"--spec-draft-n-min {flags.shortest} is above the longest draft, so nothing will be drafted")
    return DraftSettings(by_ngrams, flags.ngram_size, by_model, flags.shortest, flags.min_probability, tunes)


def affordable(drafts: DrafterChoice, plan_request: PlanRequest) -> tuple[DrafterChoice, PlanRequest]:
    """`auto` does without a drafter that does not fit, or that would take half of the context."""
    if not (drafts.model and drafts.is_optional):
        return drafts, plan_request
    without = replace(plan_request, drafter=None)
    plan, alone = make_plan(plan_request), make_plan(without)
    if not alone.fits() or (plan.fits() and 2 * plan.target.settings.context > alone.target.settings.context):
        return drafts, plan_request
    note(f"the {drafts.kind} drafter is not loaded, for lack of memory; --spec-type {drafts.kind} insists on it")
    return DrafterChoice(replace(drafts.drafting, model=0), None, None), without


def _drafter_path(target: Model, kind: str | None, flags: DraftFlags, hub: ModelFlags) -> Path | None:
    """None stands for the target's own head."""
    if flags.draft_repo:
        sidecar = fetch_drafter(flags.draft_repo, kind, hub) if kind and kind != MODEL else None
        return sidecar or fetch(flags.draft_repo, None, hub)
    if flags.draft_model or (kind == MTP and has_mtp_head(target.file)):
        return flags.draft_model
    if hub.hf_repo and kind and (sidecar := fetch_drafter(hub.hf_repo, kind, hub)):
        return sidecar
    if kind == MTP:
        raise BadInput(f"--spec-type {MTP} needs an MTP head, and {target.file.path} has none. Use {NGRAM}, or -md.")
    searched = f", and {hub.hf_repo} has none" if hub.hf_repo else ""
    raise BadInput(f"--spec-type {kind} needs a sidecar{searched}. Name one with -md or -hfd.")


def _open(target: Model, wanted: str | None, file: ModelFile) -> tuple[str, Model]:
    refuse_foreign_drafter(file)
    kind = MTP if wanted == MTP and has_mtp_head(file) else sidecar_kind(file) or MODEL
    if wanted not in (None, kind) and (wanted, kind) != (DFLASH, DSPARK):
        raise BadInput(f"--spec-type {wanted} cannot use {file.path}, which is a {kind} drafter. Use that type.")
    model = Model.read(file) if kind == MODEL else (Mtp if kind == MTP else DFlash).attach(file, target)
    if kind == MODEL or "tokenizer.ggml.tokens" in file.metadata:
        check_same_vocabulary(target.file, file)
    return kind, model


def _note_idle_flags(flags: DraftFlags, kinds: list[str], has_model: bool) -> None:
    moves_experts = flags.draft_cpu_moe or flags.draft_n_cpu_moe or flags.draft_tensor_places
    for_a_model = {
        "the draft model": flags.draft_model or flags.draft_repo,
        "placing the draft model": flags.draft_devices or flags.draft_gpu_layers != "auto" or moves_experts,
        "the draft model's cache type": {flags.draft_key_type, flags.draft_value_type} != {"f16"},
        "--spec-draft-p-min": flags.min_probability,
    }
    idle = ({} if has_model else for_a_model) | {
        "--spec-ngram-simple-size-n": flags.ngram_size != DraftFlags.ngram_size and not {AUTO, NGRAM} & {*kinds},
        "--spec-draft-n-max": flags.longest is not None and not kinds,
        "--spec-draft-n-min": flags.shortest and not kinds,
    }
    for name in filter(idle.__getitem__, idle):
        note(f"{name} has no effect with --spec-type {','.join(kinds) or 'none'}")
