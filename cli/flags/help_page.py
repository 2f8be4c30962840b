"""Lays out a command's --help: examples, then the everyday flags, then the rest by topic."""

from dataclasses import fields
from typing import Any

EXAMPLES = {
    "run": (
        'longdraft run -m model.gguf "Why is the sky blue?"',
        'git diff | longdraft run -m model.gguf "Write a commit message"',
        'longdraft run -m model.gguf --attach notes.txt "Summarize this" --json',
        "longdraft run -m model.gguf -f problem.txt --save my.run",
    ),
    "chat": ("longdraft chat -m model.gguf", "longdraft chat --preset coder", "longdraft chat --continue"),
    "batch": (
        "longdraft batch questions.jsonl -o answers.jsonl -m model.gguf -n 500",
        "longdraft batch questions.csv -o answers.jsonl -m model.gguf --ray auto",
    ),
    "resume": ("longdraft resume my.run", "longdraft resume my.run -n 20000 -c 32768", "longdraft resume --last"),
    "show": ("longdraft show my.run --follow", "longdraft show my.run --tokens 800:900 --indices"),
    "verify": ("longdraft verify my.run", "longdraft verify my.run --logprobs 5"),
    "fork": (
        'longdraft fork my.run --at 812 --insert "Wait," --save other.run',
        "longdraft fork my.run --at 4000 --answer-now --save short.run",
    ),
    "inspect": ("longdraft inspect -m model.gguf -c 32768", "longdraft inspect -m model.gguf --assume-devices 24G,12G"),
    "doctor": ("longdraft doctor", "longdraft doctor -m model.gguf -f problem.txt", "longdraft doctor my.run"),
    "bench": ("longdraft bench -m model.gguf -md drafter.gguf",),
    "serve": ("longdraft serve -m model.gguf", "longdraft serve -m model.gguf --port 8000 -c 32768 -np 8"),
    "models": ("longdraft models", "longdraft models pull HuggingFaceTB/SmolLM3-3B", "longdraft models rm SmolLM3-3B"),
    "chats": ("longdraft chats", "longdraft chats rm 20261231-143000-1a2b3c4d", "longdraft chats rm --all"),
}
_MODEL = "-m -hf -md --preset"
_REPLY = "-sys -n -c --temp -s"
_EVERYDAY = {
    "run": f"{_MODEL} --attach -p -f {_REPLY} --json --save",
    "chat": f"{_MODEL} --continue --attach {_REPLY} --plain --no-history",
    "batch": f"-o {_MODEL} {_REPLY} -np",
    "resume": "-n -c --answer-now --last --json",
    "show": "--follow --tokens --indices --least-likely --json",
    "verify": "-m --logprobs --json",
    "fork": "--at --save --insert --answer-now -n --temp -s --json",
    "inspect": f"{_MODEL} -c -ctk -ctv --assume-devices --json",
    "doctor": f"{_MODEL} -p -f --repeat --json",
    "bench": f"{_MODEL} -p --peer --synthetic --json",
    "serve": f"{_MODEL} --host --port --api-key -c -np",
}


def title_of(group: type) -> str:
    return group.__name__.replace("Flags", " flags").replace("Vllm", "vLLM")


def write_examples(name: str, formatter: Any) -> None:
    with formatter.section("Examples"):
        for line in EXAMPLES[name]:
            formatter.write(f"  {line}\n")


def write_sections(command: Any, ctx: Any, formatter: Any) -> None:
    write_examples(command.name, formatter)
    left = {param.name: param for param in command.get_params(ctx)}
    by_spelling = {spelling: name for name, param in left.items() for spelling in param.opts}
    sections = {
        "Arguments": [name for name, param in left.items() if param.param_type_name == "argument"],
        "Everyday flags": [by_spelling[spelling] for spelling in _EVERYDAY[command.name].split()],
        **{title_of(group): [each.name for each in fields(group)] for group in command.callback.__wrapped__.groups},
        "Help": list(left),
    }
    for title, names in sections.items():
        if records := [left.pop(name).get_help_record(ctx) for name in names if name in left]:
            with formatter.section(title):
                formatter.write_dl(records)
