"""Records replies to the built-in prompts, with a drafter's guess at each token, for the tests of `--spec-type auto`.

python -m benchmarks.tools.record_traces MODEL.gguf DRAFTER.gguf > tests/data/traces.jsonl
python -m benchmarks.tools.record_traces MODEL.gguf DRAFTER.gguf --held-out > tests/data/held-out-traces.jsonl
"""

import json
from pathlib import Path

import typer

from benchmarks.common.runners import load
from longdraft.gguf_loader.model_file import ModelFile
from longdraft.gguf_loader.tokenizers.tokenizer import Tokenizer
from longdraft.runtime.bench.prompts import PROMPTS
from longdraft.runtime.chat.template import RenderedChat
from longdraft.runtime.engine.rows import Rows
from longdraft.runtime.generation.events import Token
from longdraft.runtime.generation.generation import Generation
from longdraft.runtime.generation.request_state import RequestState
from longdraft.runtime.generation.scheduler import Scheduler, run_alone
from longdraft.runtime.planning.settings import EngineSettings
from longdraft.runtime.request import Request
from longdraft.runtime.sampling import Sampling

# No constant of the tuner may be fitted to the replies to these.
HELD_OUT_PROMPTS = {
    "sums": "A train covers 210 km in 3 hours, and then 90 km in 2 hours. Work out its mean speed, step by step.",
    "json": "List eight European countries as a JSON array. Give each its name, capital, currency and language.",
    "story": "Tell a long story about a lighthouse keeper who finds a letter in a bottle.",
}


def main(model: Path, drafter: Path, tokens: int = 256, held_out: bool = False) -> None:
    file, (target, small) = ModelFile.open(model), (load(path, EngineSettings(1024)) for path in (model, drafter))
    tokenizer, template = Tokenizer(file), file.value("tokenizer.chat_template", str)
    for name, text in (HELD_OUT_PROMPTS if held_out else PROMPTS).items():
        for temperature in (0, 0.8):
            prompt = RenderedChat(template, [{"role": "user", "content": text}], tokenizer).ids()
            request = Request(prompt, Sampling(1, temperature), tokens, tokenizer.vocabulary.ends)
            generation = Generation(request, target.context, tokenizer.piece)
            events = run_alone(Scheduler(target), RequestState(generation))
            reply = [event.id for event in events if isinstance(event, Token)]
            small.sampler.set(0, request.sampling.packed(small.vocabulary))
            picks = small.step_alone(Rows.committed(0, prompt, 1))
            for position, token in enumerate(reply[:-1], len(prompt)):
                picks += small.step_alone(Rows.committed(position, [token], 1))
            trace = {"name": f"{name} at {temperature}", "made_by": [model.stem, drafter.stem], "prompt": prompt}
            trace |= {"reply": reply, "guesses": [(pick.token, round(pick.probability, 2)) for pick in picks]}
            print(json.dumps(trace, separators=(",", ":")))


if __name__ == "__main__":
    typer.run(main)
