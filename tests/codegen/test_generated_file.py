"""The standalone file."""

import ast
import inspect
import pickle
import shlex
import subprocess
import sys
import traceback
from pathlib import Path

import pytest
import torch

import netdsl
from netdsl.ir.names import MODULE_ATTRIBUTES
from netdsl.operators.registry import Registry
from netdsl.tools.cli import main
from tests.support import codes

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_every_generated_file_is_standalone_and_clean_under_ruff(tmp_path):
    networks = [netdsl.load(path) for path in EXAMPLES.glob("*.net")]
    networks += [
        netdsl.loads(example) for operator in Registry().operators() for example in operator.examples
    ]
    for number, network in enumerate(networks):
        text = network.to_python()
        (tmp_path / f"model_{number}.py").write_text(text)
        imports = [
            node
            for node in ast.walk(ast.parse(text, feature_version=(3, 10)))
            if isinstance(node, ast.Import | ast.ImportFrom)
        ]
        roots = {(getattr(node, "module", None) or node.names[0].name).split(".")[0] for node in imports}
        assert roots <= {"torch", *sys.stdlib_module_names}
    for rules in ([], ["--select", "B,C4,E4,E7,F,I,RET,SIM,UP,W"]):
        command = [
            sys.executable,
            "-m",
            "ruff",
            "check",
            "--isolated",
            "--no-cache",
            "--output-format",
            "concise",
        ]
        result = subprocess.run([*command, *rules, tmp_path], capture_output=True, text=True)
        assert result.returncode == 0, result.stdout


def test_depth_adds_no_lines():
    def lines(layers):
        return netdsl.load(EXAMPLES / "llama.net", params={"layers": layers}).to_python().count("\n")

    assert lines(126) == lines(2)


def test_a_loop_of_bare_layers_stays_a_loop():
    source = (
        "param n = 2\ninput: [B, 8]\nfor _ in range(n):\n    x = x + swiglu(rms_norm(x), 4, init={'*': 0})"
    )
    assert len({netdsl.loads(source, params={"n": n}).to_python().count("\n") for n in (2, 126)}) == 1


def test_only_the_helpers_in_use_are_copied():
    text = netdsl.load(EXAMPLES / "swiglu.net").to_python()
    assert [node.name for node in ast.parse(text).body if isinstance(node, ast.ClassDef)] == [
        "GatedFeedForward",
        "Model",
    ]


def test_the_model_prints_as_the_table_and_has_its_source():
    network = netdsl.load(EXAMPLES / "swiglu.net")
    model = network.build()
    assert str(model) == str(network)
    assert inspect.getsource(type(model)) in network.to_python()
    with pytest.raises(ValueError, match=r"\[B, 16\]") as caught:
        model(torch.ones(2, 3))
    assert "check_inputs(x)" in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        (lambda model: setattr(model, "head", torch.nn.Linear(4, 37)), "out_features=37"),
        (lambda model: setattr(model, "head", torch.nn.Sequential(model.head)), "Sequential"),
        (lambda model: model.head.add_module("adapter", torch.nn.Identity()), "adapter"),
        (lambda model: setattr(model.norm, "eps", 0.25), "eps=0.25"),
        (lambda model: model.to(torch.bfloat16), "bfloat16"),
        (lambda model: model.norm.double(), "float64"),
    ],
)
def test_a_changed_model_prints_as_what_it_now_is(change, shown):
    network = netdsl.loads('input: [B, 4]\nlayer_norm(name="norm")\nlinear(10, name="head")')
    model = pickle.loads(pickle.dumps(network.build().eval().requires_grad_(False)))
    assert str(model) == str(network)
    change(model)
    assert shown in str(model) and "Parameters:" not in str(model)


def test_the_flags_in_the_header_build_the_same_file(tmp_path, capsys):
    (path := tmp_path / "m.net").write_text(
        'param widths = [2]\nparam note = "a"\ninput: [B, T, 4]\nlstm(widths[0] + len(note))'
    )
    params = {"widths": [3, 4], "note": 'it\'s """ \\ é'}
    network = netdsl.load(path, params=params, dims={"B": 2}, dtype="float64", input_shape=("B", "T", 5))
    text = network.to_python(class_name="Net", optimize=True)
    header = ast.get_docstring(ast.parse(text))
    assert "Python 3.10+ and torch 2.5+" in header
    assert main(["build", str(path), "-o", "-", *shlex.split(header.partition("`: ")[2])]) == 0
    assert capsys.readouterr().out == text


@pytest.mark.parametrize("name", ["x", "ids", "keep"])
def test_an_input_of_the_wrong_kind_of_dtype_is_named(name):
    inputs = "input x: [B, T, 4]\ninput ids: int64[B, T]\ninput keep: bool[B, T]"
    model = netdsl.loads(f"{inputs}\nattention(x + embedding(ids, 9, 4), 2, mask=keep)").build()
    good = {"x": torch.randn(1, 3, 4), "ids": torch.tensor([[1, 2, 3]]), "keep": torch.ones(1, 3).bool()}
    taken = {"x": [torch.float32, torch.bfloat16], "ids": [torch.int64, torch.int32], "keep": [torch.bool]}
    for dtype in (torch.float32, torch.bfloat16, torch.int64, torch.int32, torch.uint8, torch.bool):
        with torch.autocast("cpu", torch.bfloat16):
            if dtype in taken[name]:
                assert model(**good | {name: good[name].to(dtype)}).shape == (1, 3, 4)
            else:
                with pytest.raises(ValueError, match=f"^{name} must be .*, but it is {dtype}"):
                    model(**good | {name: good[name].to(dtype)})


@pytest.mark.parametrize(
    "name",
    [
        "self",
        "torch",
        "F",
        "nn",
        "Tensor",
        "class",
        "Model",
        "TABLE",
        "check_inputs",
        "zip",
        "list",
        "__x",
        "größe",
        "幅",
        "i",
        "x",
    ],
)
def test_any_name_works_as_a_variable_a_block_and_an_input(name):
    source = f"""
        input {name}: [B, N{name}, 4]
        def {name}_({name}, width):
            for _ in range(2):
                {name} = gelu(linear({name}, width))
            return {name} * width
        first = {name}_({name}, 4)
        def {name}(h):
            return h + linear()
        concat({name}(first), {name}_(first, 5), axis=2)
    """
    assert netdsl.loads(source).build()(torch.ones(2, 3, 4)).shape == (2, 3, 9)


def test_every_name_that_a_layer_cannot_have_is_refused():
    model = netdsl.loads("input: [B, 4]\nlinear(4)").build()
    # transformers adds `smart_apply` to every module, once it has made a model.
    assert {name for name in dir(model) if name[0] != "_"} - {"n0", "smart_apply"} <= MODULE_ATTRIBUTES
    for name in [*MODULE_ATTRIBUTES, "_modules", "a..b", "", "a\\n"]:
        assert codes(f'input: [B, 4]\nlinear(4, name="{name}")') == ["E_NAME"], name


def test_text_from_the_user_stays_text(tmp_path):
    attack = '"""\nraise SystemExit  # \\'
    path = tmp_path / f"{attack}.net"
    path.write_text(
        f"# {attack[:3]}\ninput: [B, 4]\ndef block(x, note):\n    linear(len(note))\n"
        f"block({attack!r})\nblock('b')\n"
    )
    network = netdsl.load(path)
    assert "raise SystemExit" not in network.to_python()
    assert network.build()(torch.ones(1, 4)).shape == (1, 1)


def test_control_characters_do_not_reach_the_terminal():
    with pytest.raises(netdsl.CheckError) as caught:
        netdsl.loads('input: [B, 4]\nassert False, "\\x1b[2J"  # \x1b]0;title\x07')
    assert "\x1b" not in str(caught.value) and "\x07" not in str(caught.value)
