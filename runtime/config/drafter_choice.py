"""Settles which drafters a run uses, and opens the one that has weights."""

from dataclasses import dataclass, replace
from pathlib import Path

from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.tokenizers.vocabulary import check_same_vocabulary
from longdraft.runtime.backends.sizes import MAX_SPAN_ROWS
from longdraft.runtime.config.model_files import (
    fetch,
    fetch_drafter,
    find_drafter,
    holds_a_model,
    open_model,
    pulled_drafter,
)
from longdraft.runtime.config.options import (
    AUTO,
    DEFAULT_NGRAM_SIZE,
    MODEL,
    NGRAM,
    DraftOptions,
    Frontend,
    ModelSource,
    Placing,
)
from longdraft.runtime.config.rope_overrides import override_rope
from longdraft.runtime.drafters.settings import DraftSettings
from longdraft.runtime.models.heads.dflash import DFlash
from longdraft.runtime.models.heads.draft_head import DraftHead
from longdraft.runtime.models.heads.eagle3 import Eagle3
from longdraft.runtime.models.heads.mtp import Mtp
from longdraft.runtime.models.heads.sidecars import (
    DFLASH,
    DFLASH_VARIANTS,
    EAGLE3,
    MTP,
    has_mtp_head,
    refuse_foreign_drafter,
    sidecar_kind,
)
from longdraft.runtime.models.model import Model
from longdraft.runtime.planning.planner import PlanInputs, make_plan

KINDS = AUTO, NGRAM, MODEL, MTP, DFLASH, *DFLASH_VARIANTS, EAGLE3  # in the order in which they are tried
LONGEST_DRAFT = MAX_SPAN_ROWS - 1
_HEADS: dict[str, type[Mtp | DFlash | Eagle3]] = {MTP: Mtp, EAGLE3: Eagle3}
_HEADS |= dict.fromkeys((DFLASH, *DFLASH_VARIANTS), DFlash)
_USUAL_DRAFT = 3  # of a model whose drafts are not tuned


@dataclass(frozen=True)
class DrafterChoice:
    drafting: DraftSettings
    model: Model | None
    kind: str | None  # of the model
    is_optional: bool = False  # whether no option insists on it


def check_draft_options(options: DraftOptions, frontend: Frontend) -> None:
    """Refuse all that the options alone show to be wrong."""
    spell = frontend.spell
    weighty = sorted(set(options.kinds) - {AUTO, NGRAM})
    if len(weighty) > 1:
        raise BadInput(f"{spell('draft.kinds')} names {' and '.join(weighty)}. Keep one of them; n-grams can join any.")
    if MODEL in options.kinds and not (options.path or options.repo):
        raise BadInput(f"{spell('draft.kinds')} {MODEL} needs a draft model. {_name_one(frontend)}")
    if not 0 <= options.min_probability <= 1:
        raise BadInput(f"{spell('draft.min_probability')} must be from 0 to 1, but it is {options.min_probability}.")


def choose_drafter(target: Model, options: DraftOptions, source: ModelSource, frontend: Frontend) -> DrafterChoice:
    named = next((kind for kind in options.kinds if kind not in (AUTO, NGRAM)), None)
    kind: str | None = None
    model: Model | None = None
    if not named and AUTO in options.kinds and options.repo:
        kind, model = _repository_drafter(target, options.repo, source, frontend)
    elif named or (AUTO in options.kinds and options.path):
        if path := _drafter_path(target, named, options, source, frontend):
            kind, model = _open(target, named, path, source, frontend)
        else:
            kind, model = MTP, Mtp.attach(target.file, target)
    elif AUTO in options.kinds and options.longest != 0:
        if has_mtp_head(target.file):
            model = _own_head(target, frontend)
            kind = MTP if model else None
        else:
            kind, model = _own_sidecar(target, source, frontend)
    _note_idle_options(options, model is not None, frontend)
    is_optional = not named and not options.placing.devices
    return DrafterChoice(_drafting(options, model, frontend), model, kind, is_optional)


def redrafted(drafts: DrafterChoice, options: DraftOptions, frontend: Frontend) -> DrafterChoice:
    """With other options, and the model that is loaded."""
    if missing := set(options.kinds) - {AUTO, NGRAM, drafts.kind}:
        raise BadInput(f"No {missing.pop()} drafter is loaded. Start again with that {frontend.spell('draft.kinds')}.")
    uses_model = AUTO in options.kinds or drafts.kind in options.kinds
    return replace(drafts, drafting=_drafting(options, drafts.model if uses_model else None, frontend))


def affordable(drafts: DrafterChoice, request: PlanInputs, frontend: Frontend) -> tuple[DrafterChoice, PlanInputs]:
    """`auto` does without a drafter that does not fit, or that would take half of the context."""
    if not (drafts.model and drafts.is_optional):
        return drafts, request
    without = replace(request, drafter=None)
    plan, alone = make_plan(request), make_plan(without)
    if not alone.fits() or (plan.fits() and 2 * plan.target.settings.context > alone.target.settings.context):
        return drafts, request
    insisting = f"{frontend.spell('draft.kinds')} {drafts.kind}"
    frontend.note(f"the {drafts.kind} drafter is not loaded, for lack of memory; {insisting} insists on it")
    return DrafterChoice(replace(drafts.drafting, model=0), None, None), without


def _name_one(frontend: Frontend) -> str:
    return f"Name one with {frontend.spell('draft.path')} or {frontend.spell('draft.repo')}."


def _own_head(target: Model, frontend: Frontend) -> Model | None:
    try:
        return Mtp.attach(target.file, target)
    except BadInput as error:
        frontend.note(f"the model's MTP head is not used: {error}")
        return None


def _own_sidecar(target: Model, source: ModelSource, frontend: Frontend) -> tuple[str | None, Model | None]:
    """Nobody asked for the sidecar beside the target, so the run goes on without one that cannot be used."""
    try:
        path = find_drafter(source.repo, source, frontend, may_list=False) if source.repo else pulled_drafter(source)
        if path:
            return _open(target, None, path, source, frontend)
    except BadInput as error:
        frontend.note(f"the sidecar of {source.repo or source.path} is not used: {error}")
    return None, None


def _repository_drafter(target: Model, repo: str, source: ModelSource, frontend: Frontend) -> tuple[str, Model]:
    """The repository's sidecar. If it has none for this target, its main model is the drafter."""
    try:
        if path := find_drafter(repo, source, frontend, may_list=True):
            return _open(target, None, path, source, frontend)
    except BadInput as error:
        if not holds_a_model(repo):
            raise
        frontend.note(f"the main model of {repo} drafts, because its sidecar cannot: {error}")
    return _open(target, None, fetch(repo, None, source, frontend), source, frontend)


def _drafting(options: DraftOptions, model: Model | None, frontend: Frontend) -> DraftSettings:
    note, spell = frontend
    tunes = AUTO in options.kinds
    most = model.longest if isinstance(model, DraftHead) else LONGEST_DRAFT
    if options.kinds and (options.longest or 0) > most:
        note(f"{spell('draft.longest')} {options.longest} is cut to {most}")
    if isinstance(model, DraftHead) and options.min_probability and not model.has_confidence:
        cause = f"needs a confidence head, and {model.file.path} has none"
        raise BadInput(f"{spell('draft.min_probability')} {cause}. Leave it out.")
    ceiling = LONGEST_DRAFT if options.longest is None else min(options.longest, LONGEST_DRAFT)
    by_ngrams = ceiling if tunes or NGRAM in options.kinds else 0
    by_model = 0
    if model:
        by_model = min(_USUAL_DRAFT if options.longest is None and not tunes else ceiling, most)
    if options.kinds and options.shortest > max(by_ngrams, by_model):
        note(f"{spell('draft.shortest')} {options.shortest} is above the longest draft, so nothing will be drafted")
    size = max(options.ngram_size, options.ngram_min or 1)
    return DraftSettings(by_ngrams, size, by_model, options.shortest, options.min_probability, tunes, options.ngram_min)


def _drafter_path(
    target: Model, kind: str | None, options: DraftOptions, source: ModelSource, frontend: Frontend
) -> Path | None:
    """None stands for the target's own head."""
    if options.repo:
        sidecar = fetch_drafter(options.repo, kind, source, frontend) if kind and kind != MODEL else None
        return sidecar or fetch(options.repo, None, source, frontend)
    if options.path or (kind == MTP and has_mtp_head(target.file)):
        return options.path
    if source.repo and kind and (sidecar := fetch_drafter(source.repo, kind, source, frontend)):
        return sidecar
    if kind and (sidecar := pulled_drafter(source, kind)):
        return sidecar
    asked = f"{frontend.spell('draft.kinds')} {kind}"
    if kind == MTP:
        remedy = f"Use {NGRAM}, or {frontend.spell('draft.path')}."
        raise BadInput(f"{asked} needs an MTP head, and {target.file.path} has none. {remedy}")
    searched = f", and {source.repo} has none" if source.repo else ""
    raise BadInput(f"{asked} needs a sidecar{searched}. {_name_one(frontend)}")


def _open(target: Model, wanted: str | None, path: Path, source: ModelSource, frontend: Frontend) -> tuple[str, Model]:
    file = open_model(path, frontend, models_dirs=source.models_dirs)
    refuse_foreign_drafter(file)
    kind = MTP if wanted == MTP and has_mtp_head(file) else sidecar_kind(file) or MODEL
    if wanted not in (None, kind) and not (wanted == DFLASH and kind in DFLASH_VARIANTS):
        asked = f"{frontend.spell('draft.kinds')} {wanted}"
        raise BadInput(f"{asked} cannot use {file.path}, which is a {kind} drafter. Use that type.")
    if kind == MTP:  # it is one more layer of the target
        override_rope(file, source.rope)
    model = Model.read(file) if kind == MODEL else _HEADS[kind].attach(file, target)
    if kind == MODEL or "tokenizer.ggml.tokens" in file.metadata:
        check_same_vocabulary(target.file, file)
    return kind, model


def _note_idle_options(options: DraftOptions, has_model: bool, frontend: Frontend) -> None:
    note, spell = frontend
    placing, idle = options.placing, []
    if not has_model:
        if options.path or options.repo:
            idle.append("the draft model")
        if placing != Placing(key_type=placing.key_type, value_type=placing.value_type):
            idle.append("placing the draft model")
        if (placing.key_type, placing.value_type) != (Placing.key_type, Placing.value_type):
            idle.append("the draft model's cache type")
        if options.min_probability:
            idle.append(spell("draft.min_probability"))
    if options.ngram_size != DEFAULT_NGRAM_SIZE and {AUTO, NGRAM}.isdisjoint(options.kinds):
        idle.append(spell("draft.ngram_size"))
    if options.longest is not None and not options.kinds:
        idle.append(spell("draft.longest"))
    if options.shortest and not options.kinds:
        idle.append(spell("draft.shortest"))
    for name in idle:
        note(f"{name} has no effect with {spell('draft.kinds')} {','.join(options.kinds) or 'none'}")
