"""The routes that describe the server: its model, its settings and its slots."""

import time

from longdraft.runtime.requests.fields import names_for_errors
from longdraft.runtime.sampling import SAMPLING_SETTINGS
from longdraft.server.request_queue import RequestQueue
from longdraft.server.served import Body, ServedModel
from longdraft.server.tokens import tokenizer_info

_STARTED = int(time.time())


def model_entry(served: ServedModel, name: str) -> Body:
    meta = {"n_ctx": served.context, "n_vocab": served.builder.model.architecture.vocabulary}
    entry = {"id": name, "object": "model", "created": _STARTED, "owned_by": "longdraft"}
    return entry | {"aliases": served.names, "max_model_len": served.context, "meta": meta}


def models(served: ServedModel) -> Body:
    return {"object": "list", "data": [model_entry(served, served.names[0])]}


def properties(served: ServedModel, slots: int, provenance: Body) -> Body:
    defaults = served.defaults
    sampling = served.builder.sampling(defaults, names_for_errors())
    params = {name: getattr(sampling, name) for name in SAMPLING_SETTINGS}
    params |= {"seed": defaults.seed, "n_predict": -1 if defaults.max_tokens is None else defaults.max_tokens}
    return tokenizer_info(served) | {
        "default_generation_settings": {"n_ctx": served.context, "params": params},
        "total_slots": slots,
        "model_alias": served.names[0],
        "model_path": str(served.builder.model.file.path),
        "modalities": {"vision": False, "audio": False},
        "build_info": f"longdraft {provenance['release']}",
        "provenance": provenance,
    }


def slot_list(served: ServedModel, queue: RequestQueue, slots: int) -> list[Body]:
    """The running sequences come first, in the order of their arrival."""
    running = [sequence for sequence in queue.open.values() if sequence.is_running]
    listed = [{"id": index, "n_ctx": served.context, "is_processing": index < len(running)} for index in range(slots)]
    for entry, each in zip(listed, running, strict=False):
        entry |= {"n_prompt_tokens": len(each.ticket.job.request.prompt), "n_decoded": each.generated_tokens}
    return listed
