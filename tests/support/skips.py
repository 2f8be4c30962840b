"""With `--strict-skips`, which CI passes, a skip fails unless its reason is listed here."""

import pytest

EXPECTED = (
    # The machine
    "this processor has",
    "the portable kernels round differently",
    "this system hides NUMA nodes",
    "the file was written by the native kernels",
    # With or without a card
    "too long for the PTX executor",
    "only the PTX executor can",
    "a card runs the kernels in the executor's place",
    "without tensor cores",
    # Files that a checkout may lack
    "it needs llama.cpp's models/templates",
    "this is no clone",
)


def pytest_addoption(parser):
    parser.addoption("--strict-skips", action="store_true", help="fail on a skip that tests/support/skips.py lacks")


def _checked(report, config):
    if report.skipped and config.getoption("strict_skips"):
        reason = report.longrepr[2]
        if not any(expected in reason for expected in EXPECTED):
            report.outcome, report.longrepr = "failed", f"This skip is not listed in tests/support/skips.py. {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _checked((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _checked((yield), collector.config)
