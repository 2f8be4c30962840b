import subprocess
import sys

import pytest

from tests.support.paths import ROOT


@pytest.mark.parametrize(
    ("source", "passes"),
    [
        ("def test_it(): pytest.skip('this processor has no avx2')", True),
        ("def test_it(): pytest.skip('a new reason')", False),
        ("pytest.importorskip('a_module_that_moved')", False),
    ],
)
def test_only_a_listed_skip_passes_in_ci(source, passes, tmp_path):
    (file := tmp_path / "test_sample.py").write_text(f"import pytest\n{source}\n")
    command = [sys.executable, "-m", "pytest", "-p", "tests.support.skips", "--strict-skips", file]
    command += "-c", "/dev/null", "--rootdir", tmp_path
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode == 0, "is not listed" in done.stdout) == (passes, not passes), done.stdout
