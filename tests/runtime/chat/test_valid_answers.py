"""Scripts can tell whether an answer keeps to its JSON schema."""

import json
import sys

import pytest

from tests.support import tiny
from tests.support.lines import NOISY

SCHEMA = json.dumps({"const": {"name": "a long enough value"}})


def test_an_answer_that_is_cut_off_is_not_valid_and_fails_only_with_strict(run_small):
    line = "-p", "hi", "-rea", "off", "-j", SCHEMA, "--json"
    code, out, err = run_small(*line, "-n", 4)
    assert (code, json.loads(out)["valid"]) == (0, False) and "the reply was cut off" in err
    assert run_small(*line, "-n", 4, "--strict")[0] == 1
    code, out, _ = run_small(*line, "-n", 200, "--strict", "--reasoning-budget", 0)
    assert (code, json.loads(out)["valid"]) == (0, True)
    assert "valid" not in json.loads(run_small("-p", "hi", "-n", 2, "--json", *NOISY)[1])


@pytest.mark.parametrize(
    ("schema", "answer", "is_valid"),
    [
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, "12", True),
        ({"type": "integer", "minimum": 0, "maximum": 2**64 - 1}, "12", True),
        ({"type": "number", "minimum": -3.4e38, "maximum": 3.4e38}, "1.5", True),
        ({"type": "number", "exclusiveMinimum": -sys.float_info.max, "maximum": sys.float_info.max}, "1.5", True),
        ({"type": "number", "minimum": 5e-324}, "1.5", True),
        ({"type": "integer", "minimum": 2**63}, "12", False),
    ],
)
def test_the_bounds_of_common_number_types_are_checked_afterwards(longdraft, tmp_path, schema, answer, is_valid):
    model = tiny.reciting(tmp_path / "m.gguf", list(answer)).path
    line = "-m", model, "--backend", "cpu", "-no-cnv", "-p", "hi", "--temp", 0, "-n", 20, "--json", "--strict"
    code, out, err = longdraft(*line, "-j", json.dumps(schema))
    assert code == (0 if is_valid else 1), err
    assert (json.loads(out)["text"], json.loads(out)["valid"]) == (answer, is_valid)


@pytest.mark.parametrize("rule", ["<[10]>", "!<[11]>", "<think>"])
def test_a_token_rule_of_gbnf_is_refused_by_name_but_not_within_quotes(rule, run_small):
    line = "-p", "hi", "-n", 3, "--grammar"
    code, _, err = run_small(*line, f'root ::= "a" {rule}*')
    assert code == 2 and f"the token rule {rule}," in err
    assert run_small(*line, f'root ::= "\\"{rule}" [<a>] # {rule}')[0] == 0
