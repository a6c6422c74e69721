import re

import pytest
from lsprotocol import types

import netdsl
from tests.editor.editing import in_session

pytestmark = in_session

SHOWN = {
    "widths": """\
input x: [B, 16]
output: [B, 10]
linear(32)<-> [B, 32]>  # a comment
h = relu(linear(<out_features=32>)) + swiglu(96)<-> [B, 32]>
linear(
    bias=False<, out_features=10>,
)<-> [B, 10]>
""",
    "blocks and loops": """\
input x: [B, T, 8]
def widen(x, width):
    return linear(width)<-> [B, T, 4] | [B, T, 6]>
def never_called(x):
    relu()
kept = []
for width in (4, 6, 6):
    kept.append(widen(width))<-> [B, T, 4] | [B, T, 6]>
a, b = split(2, axis=-1)<-> [B, T, 2], [B, T, 4]>
concat(a, b, axis=-1)<-> [B, T, 6]>
""",
    "half-typed": """\
input x: [B, 3, 32, 32]
conv(8, 3)<-> [B, 8, 30, 30]>
max_pool(2,
relu()
linear(5)<-> [..., 5]>
""",
}


@pytest.mark.parametrize("shown", SHOWN.values(), ids=SHOWN)
async def test_hints_show_shapes_and_inferred_widths(editor, shown):
    editor.write(re.sub(r"<(->)?[^>]*>", "", shown))
    assert await editor.with_hints() == shown


async def test_an_inferred_width_can_be_written_into_the_program(editor):
    editor.write("input x: [B, 16]\noutput: [B, 10]\nlinear(bias=False)\n")
    width, _ = await editor.hints()
    written = editor.applied(width.text_edits).replace("output: [B, 10]\n", "")
    assert netdsl.loads(written).parameter_count == 16 * 10


async def test_many_shapes_of_one_line_go_in_the_tooltip(editor):
    editor.write("input x: [B, 16]\nfor n in range(1, 21):\n    linear(n)\n")
    (hint,) = await editor.hints()
    assert hint.label == "-> [B, 1] and 19 more"
    assert hint.tooltip.splitlines() == [f"[B, {n}]" for n in range(1, 21)]


async def test_only_the_visible_lines_get_hints(editor):
    editor.write("input x: [B, 16]\n" + "relu()\n" * 50)
    hints = await editor.hints(range=types.Range(types.Position(10, 0), types.Position(13, 0)))
    assert [hint.position.line for hint in hints] == [10, 11, 12]


async def test_a_file_of_blocks_shows_the_shapes_of_the_open_network_that_uses_it(editor):
    editor.write("def widen(x):\n    linear(32)\n", "blocks.net")
    assert not await editor.hints("blocks.net")
    editor.write('from "blocks.net" import widen\ninput x: [B, T, 8]\nwiden()\n')
    assert await editor.with_hints("blocks.net") == "def widen(x):\n    linear(32)<-> [B, T, 32]>\n"
