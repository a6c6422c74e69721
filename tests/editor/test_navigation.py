from pathlib import Path

import pytest
from lsprotocol import types
from pygls.uris import to_fs_path

from tests.editor.editing import in_session

pytestmark = in_session


@pytest.mark.parametrize(
    "marked",
    [
        "param ^width = 8\nlinear(wid|th)",
        "input x: [B, ^T]\noutput: [B, |T]",
        "x = 1\ndef f(^x):\n    return |x",
        "^x = 1\ndef f(x):\n    relu()\nf(|x)",
        "^n = 1\nn = |n + 1",
        "n = 1\n^n = 2\nlinear(n|)",
        "def f(x: [B, ^D]):\n    linear(|D)",
        "for i, (a, ^b) in pairs:\n    linear(|b, ",
        "def ^stage(x):\n    relu()\nstage = stage()\nsta|ge()",
        "def f(x, ^size):\n    relu()\nf(si|ze=4)",
        "def f(x):\n    |g()\ndef ^g(x):\n    relu()",
        "output |y\n^y = relu()",
        "^encode = shared(linear, 4)\nenc|ode()",
        'input x: [B, 4]\n^linear(4, name="a")\nlinear(tie="|a")',
    ],
)
async def test_a_name_leads_to_its_binding(editor, marked):
    """`^` marks where it leads."""
    location = await editor.definition(marked.replace("^", ""))
    assert location.uri == editor.uri()
    assert location.range.start == editor.position(marked.replace("|", "").partition("^")[0])


@pytest.mark.parametrize(
    "marked", ['from "lib/a.net" import g as h\n|h()', 'from "lib/a.net" import |g as h']
)
async def test_definitions_are_followed_across_imports_into_unsaved_buffers(editor, marked):
    (editor.folder / "lib").mkdir()
    (editor.folder / "lib/a.net").write_text('from "../b.net" import f as g\n')
    editor.write("# not saved\ndef f(x):\n    relu()\n", "b.net")
    location = await editor.definition(marked)
    assert (location.uri, location.range.start) == (editor.uri("b.net"), types.Position(1, 4))


async def test_an_import_leads_to_its_file(editor):
    assert await editor.definition('from "a|.net" import f') is None
    (editor.folder / "a.net").write_text("")
    assert (await editor.definition('from "a|.net" import f')).uri == editor.uri("a.net")


async def test_an_operator_leads_to_its_declaration_even_beside_a_variable_of_its_name(editor):
    location = await editor.definition("linear = 3\nlin|ear(8)")
    lines = Path(to_fs_path(location.uri)).read_text().splitlines()
    assert lines[location.range.start.line].startswith("class Linear(")


async def test_the_outline_lists_params_inputs_and_blocks(editor):
    editor.write("param n = 1\ninput x: [B, n]\ndef f(x):\n    relu()\nf()\n")
    symbols = await editor.client.text_document_document_symbol_async(
        types.DocumentSymbolParams(editor.document())
    )
    assert [symbol.name for symbol in symbols] == ["n", "x", "f"]
    assert editor.covered(symbols[-1].range) == "def f(x):\n    relu()"
