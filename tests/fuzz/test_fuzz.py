"""A short run of each fuzzer, and proof that they notice what they are there to notice."""

import logging

import pytest

from teletensor_protocol.ops import TABLE
from teletensor_worker.ops.registry import PREPARERS, Kernel
from teletensor_worker.runtime.memory import Allocator
from tests.fuzz import calls
from tests.fuzz.callers import fuzz_callers
from tests.fuzz.data import fuzz_data
from tests.fuzz.episodes import Report, fuzz_core, fuzz_decoder
from tests.fuzz.programs import fuzz_programs


def run(fuzzer, episodes):
    total = Report()
    for seed in range(episodes):
        total.add(seed, fuzzer(seed))
    return total


def test_the_decoder():
    report = run(fuzz_decoder, 6)
    assert not report.findings
    assert 0.2 < report.counts["decoded"] / report.counts["messages"] < 0.8


@pytest.mark.slow
def test_the_core():
    report = run(fuzz_core, 10)
    assert not report.findings
    assert len(report.ran) > 0.8 * len(TABLE)
    assert all(report.counts[kind] for kind in ("invalid", "memory", "index", "value"))


def test_files_and_published_tensors():
    report = run(fuzz_data, 2)
    assert not report.findings
    assert all(report.counts[kind] for kind in ("ReadFile", "CommitFile", "BorrowVersion"))


def test_programs():
    report = run(fuzz_programs, 2)
    assert not report.findings
    assert all(report.counts[kind] for kind in ("RunProgram", "ExplainProgram", "invalid", "same"))


def test_callers():
    report = run(fuzz_callers, 6)
    assert not report.findings
    assert all(report.counts[kind] for kind in ("overtook", "same", "lost"))


def test_every_row_can_be_fuzzed():
    for op in TABLE.values():
        assert op.infer(*calls.first_accepted(op))


@pytest.mark.parametrize(
    ("bug", "finding"),
    [
        (lambda outputs, inputs: None, "left bytes unwritten"),
        (lambda outputs, inputs: 1 / 0, "raised ZeroDivisionError"),
        (lambda *_: logging.getLogger("teletensor_worker.ops").info("a\nb"), "not one line"),
    ],
)
def test_a_bug_in_an_op_is_found(monkeypatch, bug, finding):
    for op in TABLE.values():
        if op.in_place:
            monkeypatch.setitem(PREPARERS, op, lambda *_: Kernel(bug))
    assert any(finding in kind for kind in fuzz_core(0).findings)


def test_a_leak_is_found(monkeypatch):
    monkeypatch.setattr(Allocator, "release", lambda self, storage: None)
    assert "the ledger did not return to zero" in fuzz_core(0).findings
