import pytest
from lsprotocol import types

from tests.editor.editing import in_session
from tests.support import codes, diagnostics

pytestmark = in_session
HEAD = "input x: [B, 16]\n"
USER = 'from "blocks.net" import widen\n' + HEAD + "output: [B, 32]\nwiden()\n"


def widen(width):
    return f"def widen(x):\n    linear({width})\n"


async def test_an_error_comes_and_goes_as_the_text_changes(editor):
    text = HEAD + "output: [B, 10]\nlinear(12)\n"
    (shown,), (expected,) = await editor.check(text), diagnostics(text)
    assert (shown.code, shown.severity) == ("E_CONSTRAINT", types.DiagnosticSeverity.Error)
    assert shown.message.startswith(expected.message)
    assert editor.covered(shown.range) == expected.span.text
    assert [editor.covered(r.location.range) for r in shown.related_information] == [
        label.span.text for label in expected.related
    ]
    assert await editor.check(text.replace("12", "10")) == []


async def test_a_warning_is_a_warning(editor):
    (shown,) = await editor.check("input x: [B, 3, 9, 9]\nconv(4, 2, stride=2)\n")
    assert (shown.code, shown.severity) == ("W_DROPPED", types.DiagnosticSeverity.Warning)


@pytest.mark.parametrize("line", ["lineer(8)", "linear(8, bais=False)", "linear(8", "linear(8 bias=False)"])
async def test_a_quick_fix_mends_its_error(editor, line):
    (shown,) = await editor.check(f"{HEAD}{line}\nrelu()\n")
    (action,) = await editor.actions(shown.range)
    assert codes(editor.applied(action.edit.changes[editor.uri()])) == []
    assert not await editor.actions(types.Range(types.Position(0, 0), types.Position(0, 3)))


async def test_a_broken_line_hides_no_other_error(editor):
    shown = await editor.check(HEAD + "linear(8,\nrelu(=)\nlineer(4)\n")
    assert [(found.code, found.range.start.line) for found in shown] == [
        ("E_SYNTAX", 1),
        ("E_SYNTAX", 2),
        ("E_OPERATOR", 3),
    ]


async def test_a_burst_of_edits_ends_with_the_problems_of_the_last(editor):
    for width in range(1, 40):
        editor.write(f"{HEAD}linear({width})\n")
    editor.write(HEAD + "lineer(8)\n")
    while not (shown := await editor.problems()):
        pass
    assert [found.code for found in shown] == ["E_OPERATOR"]


async def test_closing_a_file_clears_its_problems(editor):
    assert await editor.check("relu(")
    editor.close()
    assert await editor.problems() == []


@pytest.mark.parametrize("name", ["blocks.net", "untitled:Untitled-1", "with space ä.txt"])
async def test_a_file_of_blocks_needs_no_input_but_is_still_checked(editor, name):
    assert await editor.check("param n = 4\n" + widen("n"), name) == []
    (shown,) = await editor.check("size = 2 * undefined\n" + widen(4), name)
    assert editor.covered(shown.range, editor.texts[name]) == "undefined"
    assert [found.code for found in await editor.check(widen(4) + "def half(x", name)] == ["E_SYNTAX"]


async def test_a_network_does_need_an_input(editor):
    (shown,) = await editor.check("linear(8)\n")
    assert "no input" in shown.message


async def test_an_import_reads_the_unsaved_buffer_and_the_disk_again_once_it_is_closed(editor):
    (editor.folder / "blocks.net").write_text(widen(32))
    assert await editor.check(USER) == []
    editor.write(widen(31), "blocks.net")
    assert [found.code for found in await editor.problems()] == ["E_CONSTRAINT"]
    editor.close("blocks.net")
    assert await editor.problems() == []


async def test_an_import_that_appears_on_disk_is_noticed(editor):
    assert [found.code for found in await editor.check(USER)] == ["E_IMPORT"]
    (editor.folder / "blocks.net").write_text(widen(32))
    created = types.FileEvent(editor.uri("blocks.net"), types.FileChangeType.Created)
    editor.client.workspace_did_change_watched_files(types.DidChangeWatchedFilesParams([created]))
    assert await editor.problems() == []


async def test_an_error_inside_an_import_shows_at_the_call_and_is_fixed_there(editor):
    await editor.check(widen("32, bais=False"), "blocks.net")
    (shown,) = await editor.check(USER)
    assert editor.covered(shown.range) == "widen()"
    assert shown.message.startswith("in blocks.net:2: ")
    assert shown.related_information[0].location.uri == editor.uri("blocks.net")
    (action,) = await editor.actions(shown.range)
    assert editor.applied(action.edit.changes[editor.uri("blocks.net")], "blocks.net") == widen(
        "32, bias=False"
    )


async def test_circular_imports_are_reported_in_both_files(editor):
    await editor.check('from "b.net" import f\n', "a.net")
    assert "circular" in (await editor.check('from "a.net" import f\n', "b.net"))[0].message
    assert "circular" in (await editor.problems("a.net"))[0].message


async def test_an_error_two_imports_away_shows_at_the_import_that_leads_there(editor):
    files = {"fine.net": "a = 1", "middle.net": 'from "far.net" import b', "far.net": "b = 1 +"}
    for name, text in files.items():
        (editor.folder / name).write_text(text)
    (shown,) = await editor.check(f'from "fine.net" import a\nfrom "middle.net" import b\n{HEAD}relu()\n')
    assert (editor.covered(shown.range), shown.message[:12]) == ('"middle.net"', "in far.net:1")


async def test_the_advice_that_takes_further_passes_follows_with_its_fix(editor):
    text = "input x: [B, 3, 30, 30]\nx + upsample(max_pool(4), 4)\n"
    (expected,) = diagnostics(text)
    assert "the input size 30" in expected.fixes[0].text
    (shown,) = await editor.check(text)
    while expected.fixes[0].text not in shown.message:
        (shown,) = await editor.problems()
    action, *_ = await editor.actions(shown.range)
    assert codes(editor.applied(action.edit.changes[editor.uri()])) == []
