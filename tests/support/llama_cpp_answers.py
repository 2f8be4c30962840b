"""What llama.cpp computes for the files of `variants.py`. The tests compare with a stored copy.

    python -m tests.support.llama_cpp_answers LLAMA_SPECULATIVE_SIMPLE

writes that copy again. It needs llama-cpp-python 0.3.38, and that program from the same llama.cpp (commit f5e6915).
"""

import json
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from longdraft.gguf_loader.model_file import ModelFile
from longdraft.runtime.models.heads.sidecars import sidecar_kind
from tests.support import sidecars, tiny, variants
from tests.support.backends import make_backend
from tests.support.paths import DATA
from tests.support.runs import WatchedRunner, all_logits, random_prompt

STORED = DATA / "llama-cpp-answers.json"
IDS = random_prompt(40)
_KEPT = 8  # logits, of the last position


def our_logits(path, backend):
    runner = WatchedRunner(ModelFile.open(path), make_backend(backend), 256, cache="f32")
    return all_logits(runner, IDS)[-1, 10 : 10 + _KEPT].numpy()


def their_logits(path):
    """None if llama.cpp refuses the file. It often does so by aborting, so it runs in a child process."""
    import llama_cpp

    def compute():
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        os.environ["GGML_NO_BACKTRACE"] = "1"
        options = {"n_ctx": 256, "n_threads": 1, "n_threads_batch": 1, "type_k": 0, "type_v": 0}  # 0 is F32
        model = llama_cpp.Llama(str(path), logits_all=True, verbose=False, **options)
        model.eval(IDS)
        sender.send(np.array(model.scores[len(IDS) - 1, 10 : 10 + _KEPT]))

    receiver, sender = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=compute)
    child.start()
    child.join()
    return receiver.recv() if receiver.poll() else None


# Each sidecar's options. Its target is a Qwen3, except for the MTP block.
DRAFTERS = {
    "dflash2": {"head": sidecars.dflash2},
    "dflash2 with a reduced vocabulary": {
        "head": partial(sidecars.dflash2, count=4, taps=3, group=4),
        "reduced": 60,
        "extras": ["post_attention_norm", "post_ffw_norm"],
    },
    "lilicorr": {"head": sidecars.lilicorr},
    "lilicorr with convolutions": {"head": partial(sidecars.lilicorr, width=96, count=5, taps=2)},
    "dense mtp": {},
}
PROMPTS, BLOCK, DRAFT = [f"{letter} and {letter * 3}" for letter in "abcdefghijkl"], 6, 5
ASKED = 8  # tokens after each prompt
_LIKELY = [70, 100]


def write_pair(folder, name, mtp_ratio=0):
    """A target that uses only a few tokens, so that a random drafter is often right, and that drafter."""
    architecture = "qwen4exp" if name == "dense mtp" else "qwen3"
    metadata, tensors = variants.family(architecture, mtp=name == "dense mtp")
    output = np.zeros_like(tensors["output.weight"][1]).view(np.float32)
    output[_LIKELY] = tensors["output.weight"][1].view(np.float32)[_LIKELY]
    output[[token + 1 for token in _LIKELY]] = -output[_LIKELY]
    output += np.random.default_rng(0).normal(0, 1e-3, output.shape)  # no two logits are equal
    tensors = tensors | {"output.weight": ("F32", output)}
    if name == "dense mtp":
        ratios = metadata[key := "qwen4exp.attention.compress_ratios"]
        metadata = metadata | {key: [*ratios[:-1], mtp_ratio], "qwen4exp.attention.indexer.top_k": 256}
        return tiny.saved(folder / "t.gguf", metadata, tensors), sidecars.write_mtp(
            folder / "d.gguf", metadata, tensors
        )
    head = sidecars.write_block_drafter(
        folder / "d.gguf", tiny.sizes_of("qwen3"), [0, 1], block=BLOCK, **DRAFTERS[name]
    )
    if reduced := DRAFTERS[name].get("reduced"):  # it must be able to guess the target's tokens
        kept = np.array(sorted({*range(reduced - 4), *_LIKELY, *(token + 1 for token in _LIKELY)}))
        own = {key: ("F32", each.read_floats()) for key, each in head.tensors.items() if key != "d2t"}
        own |= {"d2t": ("I64", kept), "output.weight": ("F32", output[kept])}
        head = tiny.saved(folder / "reduced.gguf", head.metadata, own)
    return tiny.saved(folder / "t.gguf", metadata, tensors), head


def their_acceptance(program, target, head, prompt):
    """How many tokens it generated, drafted and accepted."""
    kind = sidecar_kind(head)
    line = [program, "-m", target.path, "-md", head.path, "--spec-type", kind, "-p", prompt, "-n", ASKED, "--temp", 0]
    line += ["--spec-draft-n-max", DRAFT, "--spec-draft-p-min", 0, "-c", 512, "-t", 1, "-fa", "off", "--ignore-eos"]
    line += [word for flag in ("-ctk", "-ctv", "-ctkd", "-ctvd") for word in (flag, "f32")]
    log = subprocess.run(list(map(str, line)), capture_output=True, check=True).stderr.decode(errors="replace")
    return [int(re.search(rf"{name} *= (\d+)", log)[1]) for name in ("n_predict", "n_drafted", "n_accept")]


def _rounded(logits):
    return [round(float(value), 4) for value in logits]


def main():
    answers = {"files": {}, "changes": {}, "drafters": {}}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)

        def logits_of(parts):
            return their_logits(tiny.write_gguf(folder / "m.gguf", *parts))

        for name in DRAFTERS:
            # llama.cpp aborts on a ratio of 0. An indexer that keeps more tokens than the text has is dense too.
            pair = write_pair(folder, name, mtp_ratio=4)
            answers["drafters"][name] = [their_acceptance(sys.argv[1], *pair, prompt) for prompt in PROMPTS]
        for name, parts in (variants.WHOLE_FILES | variants.QUANTIZED_FILES).items():
            answers["files"][name] = _rounded(logits_of(parts()))
        for name in variants.ARCHITECTURES:
            for change in variants.changes_of(name):
                logits = logits_of(variants.changed(name, change))
                if logits is not None and not np.allclose(logits, answers["files"][name], rtol=0, atol=1e-3):
                    answers["changes"][f"{name}: {change}"] = _rounded(logits)
    STORED.write_text(json.dumps(answers).replace('], "', '],\n"') + "\n")


if __name__ == "__main__":
    main()
