"""Whole reports, one small program each. UPDATE_SNAPSHOTS=1 rewrites them, to be read in the diff."""

import os
from pathlib import Path

import pytest

import netdsl
from netdsl.diagnostics.diagnostic import apply_edits
from netdsl.diagnostics.render import plain, render
from tests.support import diagnostics

FOLDER = Path(__file__).parent / "snapshots"
NAMES = sorted(path.name for path in FOLDER.glob("*.net"))


@pytest.fixture(autouse=True)
def in_folder(monkeypatch):
    monkeypatch.chdir(FOLDER)


def problems(name):
    try:
        return netdsl.load(name).diagnostics
    except netdsl.CheckError as error:
        return error.diagnostics


@pytest.mark.parametrize("name", NAMES)
def test_the_report_is_as_recorded(name):
    found, snapshot = problems(name), Path(name).with_suffix(".txt")
    report = plain(render(found)) + "\n"
    if os.environ.get("UPDATE_SNAPSHOTS"):
        snapshot.write_text(report, encoding="utf-8")
    assert found
    assert report == snapshot.read_text(encoding="utf-8")


def test_applying_an_edit_removes_its_error():
    applied = 0
    for name in NAMES:
        found = problems(name)
        for problem in found:
            for fix in problem.fixes:
                if fix.edits and fix.edits[0].span.source.name == name:
                    after = diagnostics(apply_edits(problem.span.source.text, fix.edits))
                    assert problem.message not in [other.message for other in after], (name, fix.text)
                    assert len(after) <= len(found), (name, fix.text)
                    applied += 1
    assert applied >= 40
