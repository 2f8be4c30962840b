"""Which of the `gpu` tests are quick when the PTX executor runs them. The rest are then marked slow."""

import re

import pytest

# Each is a regular expression for the start of a test's id, after "tests/test_".
QUICK = [
    r"ptx_executor",
    r"attention.py::test_attention_with_sinks",
]


def mark_for_the_executor(item):
    if not any(re.match(f"tests/test_{pattern}", item.nodeid) for pattern in QUICK):
        item.add_marker(pytest.mark.slow)
