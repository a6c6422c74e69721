import ast
import inspect

import pytest
import torch

from netdsl.evaluator.builtins import BUILTINS
from netdsl.operators.registry import Registry
from netdsl.operators.validation import SETTINGS
from netdsl.reports.reference import operator_page
from netdsl.tools.editor import vocabulary
from tests.editor.editing import in_session

PROGRAM = """\
param width = 8
param hidden = 4 * width
input ids: int64[B, T]

# Mixes the features.
def mix(x, size=hidden):
    h = linear(size, name="up")
    return x + linear(h, width, name="down")

embedding(50, width, name="wte")
pos_embed(64)
for _ in range(3):
    mix(name="h")
linear(50, bias=False, tie="wte", name="head")
"""


def at(marked):
    assert PROGRAM.count(marked.replace("|", "")) == 1
    return PROGRAM.replace(marked.replace("|", ""), marked)


@in_session
async def test_an_operator_shows_its_layer_and_its_reference(editor):
    text = await editor.hover(at("lin|ear(size"))
    oracle = torch.nn.Linear(8, 32)
    assert "h.0.up ... h.2.up (x3): [B, T, 8] -> [B, T, 32]" in text
    assert f"{sum(weight.numel() for weight in oracle.parameters())} parameters each" in text
    assert all(f"{key} {list(weight.shape)}" in text for key, weight in oracle.named_parameters())
    assert text.endswith(operator_page(Registry().find("linear"), examples=False))


@in_session
@pytest.mark.parametrize(
    ("marked", "expected"),
    [
        ("m|ix(name", ["552 parameters each", "down.weight [8, 32]", "def mix(x, size=hidden)", "Mixes the"]),
        ("linear|(50", ["weight [50, 8], tied to wte.weight"]),
        ("x |+ linear", ["[B, T, 8], [B, T, 8] -> [B, T, 8]"]),
        ("|x + linear", ["x: [B, T, 8]"]),
        ("linear(|h,", ["h: [B, T, 32]"]),
        ("|h = lin", ["h: [B, T, 32]"]),
        ("size=hid|den", ["param hidden = 4 * width  # 32"]),
        ("B, |T", ["free dimension", "T <= 64"]),
        ("bi|as=", ["bias=True", "bool"]),
        ("t|ie=", ["another layer"]),
        ("ran|ge", ["range(*bounds)"]),
        ("inp|ut", ["Declares an input", "Parameters: 2,568"]),
    ],
)
async def test_other_names_say_what_they_are(editor, marked, expected):
    text = await editor.hover(at(marked))
    assert [part for part in expected if part not in text] == []


@in_session
async def test_the_reference_shows_on_a_half_typed_line_and_for_a_pinned_version(editor):
    assert "# swiglu" in await editor.hover("input x: [B, 4]\nswi|glu@1(8, \n")
    assert await editor.hover("# lin|ear\n") is None
    assert await editor.hover("unkn|own(8)\n") is None


@in_session
async def test_a_users_words_stay_text(editor):
    text = await editor.hover('def f(x):\n    """```\n    ![x](picture.png)"""\n|f()\n')
    assert text.endswith("````text\n```\n![x](picture.png)\n````")


def test_every_built_in_and_setting_is_described_with_its_real_parameters():
    assert (set(vocabulary.FUNCTIONS), set(vocabulary.SETTINGS)) == (set(BUILTINS), set(SETTINGS))
    for name, (parameters, help) in vocabulary.FUNCTIONS.items():
        if "init=" in help:
            real = inspect.signature(getattr(torch.nn.init, f"{name.replace('truncated', 'trunc')}_"))
            described = dict(part.split("=") for part in parameters.split(", "))
            assert all(
                real.parameters[key].default == ast.literal_eval(text) for key, text in described.items()
            )
        elif name not in ("shared", "unused"):
            real = list(inspect.signature(BUILTINS[name].function).parameters.values())[1:]
            assert parameters == ", ".join(str(part.replace(annotation=part.empty)) for part in real)


@in_session
async def test_externs_and_imported_networks_are_described(editor):
    program = 'import "gone.net" as other\nextern eye(x: [B, 4]) -> [B, 2]\ninput: [B, 4]\neye()\nother()\n'
    assert "eye(x: [B, 4])" in await editor.hover(program.replace("eye()", "e|ye()"))
    assert "supplies" in await editor.hover(program.replace("extern", "ext|ern"))
    assert "gone.net" in await editor.hover(program.replace("other()", "ot|her()"))
