"""The routes that describe the server: its models, their settings and their slots."""

import time

from longdraft.runtime.requests.fields import names_for_errors
from longdraft.runtime.sampling import SAMPLING_SETTINGS
from longdraft.runtime.storage.arithmetic import release_number
from longdraft.server.model_instance import ModelInstance
from longdraft.server.served import Body
from longdraft.server.tokens import tokenizer_info

_STARTED = int(time.time())


def model_entry(name: str, instance: ModelInstance | None) -> Body:
    """A model's context is known only once it has a plan."""
    state = "unloaded" if not (instance and instance.queue) else "loaded" if instance.queue.is_working else "loading"
    entry = {"id": name, "object": "model", "created": _STARTED, "owned_by": "longdraft", "status": {"value": state}}
    if not instance:
        return entry
    served = instance.served
    meta = {"n_ctx": served.context, "n_vocab": served.builder.model.architecture.vocabulary}
    return entry | {"aliases": served.names, "max_model_len": served.context, "meta": meta}


def router_properties() -> Body:
    """As llama-server's, when it has several models and none is named."""
    return {"role": "router", "build_info": f"longdraft {release_number()}"}


def properties(instance: ModelInstance) -> Body:
    served, provenance = instance.served, instance.engine.provenance
    defaults = served.defaults
    sampling = served.builder.sampling(defaults, names_for_errors())
    params = {name: getattr(sampling, name) for name in SAMPLING_SETTINGS}
    params |= {"seed": defaults.seed, "n_predict": -1 if defaults.max_tokens is None else defaults.max_tokens}
    return tokenizer_info(served) | {
        "default_generation_settings": {"n_ctx": served.context, "params": params},
        "total_slots": instance.slots,
        "model_alias": served.names[0],
        "model_path": str(served.builder.model.file.path),
        "modalities": {"vision": False, "audio": False},
        "is_sleeping": instance.queue is None,
        "build_info": f"longdraft {provenance['release']}",
        "provenance": provenance,
    }


def slot_list(instance: ModelInstance) -> list[Body]:
    """The running sequences come first, in the order of their arrival."""
    running = [sequence for sequence in instance.queue.open.values() if sequence.is_running] if instance.queue else []
    context = instance.served.context
    listed = [{"id": index, "n_ctx": context, "is_processing": index < len(running)} for index in range(instance.slots)]
    for entry, each in zip(listed, running, strict=False):
        entry |= {"n_prompt_tokens": len(each.ticket.job.request.prompt), "n_decoded": each.generated_tokens}
    return listed
