"""Starts `longdraft serve` on loopback, and talks to it."""

import json
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import anthropic
import httpx
import openai
import psutil

from tests.support import tiny
from tests.support.paths import ROOT

# Like Qwen3.5's: it opens the thought, writes calls as functions, and refuses a system message that is not the first.
TEMPLATE = r"""
{%- if tools %}<|im_start|>tools{% for tool in tools %} {{ tool.function.name }}{% endfor %}<|im_end|>{% endif %}
{%- for m in messages %}
    {%- if m.role == 'system' and not loop.first %}{{ raise_exception('The system message must be first') }}{% endif %}
    {{- '<|im_start|>' + m.role + '\n' }}
    {%- if m.role == 'assistant' and m.reasoning_content and preserve_thinking %}
        {{- '<think>\n' + m.reasoning_content + '</think>\n\n' }}
    {%- endif %}
    {{- m.content }}
    {%- for call in m.tool_calls or [] %}
        {{- '<tool_call>\n<function=' + call.function.name + '>\n' }}
        {%- for key, value in call.function.arguments.items() %}
            {{- '<parameter=' + key + '>\n' ~ value ~ '\n</parameter>\n' }}
        {%- endfor %}
        {{- '</function>\n</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>' }}
{%- endfor %}
{{- '<|im_start|>assistant\n<think>\n' if enable_thinking else '<|im_start|>assistant\n' }}"""
NOISY = {"temperature": 4, "top_k": 0, "min_p": 0, "ignore_eos": True}


def hybrid(folder):
    """Random weights, with an MTP head."""
    metadata, tensors = tiny.parts_of("qwen35moe", ("Q8_0",))
    return tiny.write_gguf(folder / "hybrid.gguf", metadata | {"tokenizer.chat_template": TEMPLATE}, tensors)


def wait_until(condition, seconds=120, pause=0.02):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(pause)
    return result


class Server:
    def __init__(self, *flags, key=None, before="", waits=True):
        """`before` is Python that runs in the server's process first."""
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        line = ["serve", "--port", 0, "--backend", "cpu", *flags, *(["--api-key", key] if key else [])]
        command = [sys.executable, "-c", f"{before}\nfrom longdraft.cli.main import main; main()", *map(str, line)]
        self.process = subprocess.Popen(command, stderr=self._log, cwd=ROOT)
        self.url = self._wait_for(r"listening on (\S+)")[1]
        headers = {"x-api-key": key} if key else {}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=120, trust_env=False)
        options = {"api_key": key or "none", "max_retries": 0, "timeout": 120}
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", **options)
        self.anthropic = anthropic.Anthropic(base_url=self.url, **options)
        if waits:
            self._wait_for("the model is ready")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        self._log.close()

    @property
    def log(self):
        return Path(self._log.name).read_text()

    @property
    def workers(self):
        found = []
        for child in psutil.Process(self.process.pid).children():
            with suppress(psutil.NoSuchProcess):
                found += [child] * ("longdraft.runtime.worker.transport" in child.cmdline())
        return found

    @property
    def worker(self):
        return next(iter(self.workers), None)

    def post(self, path, **body):
        response = self.http.post(path, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def events(self, path, **body):
        """Leaving the loop early disconnects."""
        with self.http.stream("POST", path, json=body | {"stream": True}) as response:
            assert response.status_code == 200, response.read()
            for line in response.iter_lines():
                if line.startswith("data: {"):
                    yield json.loads(line.removeprefix("data: "))

    def metric(self, name):
        return float(re.search(rf"^\w+:{name} (\S+)", self.http.get("/metrics").text, re.M)[1])

    def wait_until_idle(self):
        names = "requests_processing", "requests_deferred", "kv_cache_usage_ratio"
        wait_until(lambda: not any(map(self.metric, names)))

    def _wait_for(self, pattern):
        def found():
            assert self.process.poll() is None, self.log
            return re.search(pattern, self.log)

        return wait_until(found)
