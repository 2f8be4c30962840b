"""`longdraft serve`, with replies that a script dictates, so that a model with random weights can drive an agent.

python -m benchmarks.tools.scripted_server FOLDER FLAGS...

FOLDER/script has one line for each request that offers a shell tool: a command to call, or an empty line for an answer.
A grammar forces each reply, and the prompts are left as they are. FOLDER/usage gets each such request's counts.
"""

import json
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from longdraft.cli.main import main
from longdraft.server.replying import GenerationResponse
from longdraft.server.served import Body, ServedModel, Task

_SHELL_TOOLS = "Bash", "bash", "exec_command", "shell_command"
_ANSWER = {"tools": [], "tool_choice": "none", "grammar": 'root ::= "Done."'}
_chat_task, _log = ServedModel.chat_task, GenerationResponse._log


def _shell_tool(task: Task) -> Body | None:
    functions = (tool.get("function", tool) for tool in task.tools or ())
    return next((function for function in functions if function.get("name") in _SHELL_TOOLS), None)


def _forcing(tool: Body, command: str) -> Body:
    """The fields of a request whose only possible reply is this call."""
    required = tool["parameters"]["required"]
    values = {name: {"enum": [command if name in ("command", "cmd") else "Looks"]} for name in required}
    parameters = {"type": "object", "properties": values, "required": required, "additionalProperties": False}
    only = {"type": "function", "function": {"name": tool["name"], "parameters": parameters}}
    return {"tools": [only], "tool_choice": "required", "parallel_tool_calls": False}


def install(folder: Path) -> None:
    script = iter((folder / "script").read_text().split("\n"))

    def chat_task(served: ServedModel, body: Body) -> Task:
        task = _chat_task(served, body)
        tool = _shell_tool(task)
        command = next(script, "") if tool else ""
        kept = {name: value for name, value in body.items() if name != "response_format"}
        forced = _chat_task(served, kept | (_forcing(tool, command) if tool and command else _ANSWER))
        choice = task.choices[0]
        choice.request = replace(forced.choices[0].request, prompt=choice.request.prompt)
        return task

    def log(response: GenerationResponse, path: str) -> None:
        _log(response, path)
        if _shell_tool(task := response._task):
            usage: dict[str, Any] = {"prompt": task.prompt_tokens, "cached": task.cached_tokens, "notes": task.notes}
            with (folder / "usage").open("a") as file:
                print(json.dumps(usage), file=file)

    ServedModel.chat_task = chat_task  # type: ignore[method-assign, assignment]
    GenerationResponse._log = log  # type: ignore[method-assign, assignment]


if __name__ == "__main__":
    install(Path(sys.argv[1]))
    sys.argv[1] = "serve"
    main()
