"""What every built-in declaration keeps to."""

import ast
import re
import typing
from functools import cache
from pathlib import Path

import pytest
import torch
from netdsl.ops import CATEGORIES

import netdsl
from netdsl.ir.nodes import OpCall
from netdsl.ir.walking import calls_in
from netdsl.operators import INFERRED, Args
from netdsl.operators.registry import Registry, _category, built_in_versions
from netdsl.testing import _variations

OPERATORS = {operator.name: operator for operator in Registry().operators()}
FOLDER = Path(netdsl.ops.__path__[0])
DECLARATIONS = {path.name: ast.parse(path.read_text()) for path in FOLDER.glob("*.py")}
TARGET = r"(?:impl/\w+\.py:|nn\.|F\.|torch\.)"


@cache
def layers_of(name):
    """The operator's layers in its examples, with each flag, choice and sample value."""
    operator, networks = OPERATORS[name], []
    for example in operator.examples:
        networks.append(written := netdsl.loads(example))
        for text in _variations(operator, written):
            try:
                networks.append(netdsl.loads(text))
            except netdsl.CheckError:
                continue
    steps = [step for network in networks for step in calls_in(network.graph.root.body)]
    return [
        step.operation for step in steps if isinstance(step, OpCall) and step.operation.operator is operator
    ]


@pytest.mark.parametrize("name", OPERATORS)
def test_solving_overwrites_no_argument(name):
    for layer in layers_of(name):
        for key, argument in layer.operator.by_name.items():
            if key in layer.given and not argument.variadic and not argument.collects_keywords:
                assert getattr(layer.args, key) == layer.arguments[key], key
            elif key not in layer.given and argument.default is not INFERRED:
                assert getattr(layer.args, key) == argument.default, key


@pytest.mark.parametrize(
    "call",
    ["attention(x, 2, mask=m)", "latent_attention(x, 2, 3, mask=m)", "scaled_dot_product(q, q, q, mask=m)"],
)
def test_folding_leading_axes_overwrites_no_size_or_input(call):
    lines = "input x: [B, N, T, 4]\ninput m: bool[B, N, T]\nfeature_axis(-1)\n"
    lines += "q = unsqueeze(2)\n" if "q" in call else "x = identity()\n"
    layer = netdsl.loads(lines + call).graph.root.body[-1].operation
    batch, windows, _ = layer.input_types[-1].shape
    assert layer.args.mask.shape == layer.input_types[-1].shape
    assert (getattr(layer.args, "B", batch), layer.args.rows) == (batch, batch * windows)


@pytest.mark.parametrize("name", [name for name, operator in OPERATORS.items() if operator.by_name])
def test_a_built_in_operator_declares_its_arguments_in_a_record(name):
    """mypy cannot see into the tests of `needs`, so each is run too."""
    assert OPERATORS[name].record is not Args
    for argument in OPERATORS[name].by_name.values():
        for layer in layers_of(name) if argument.needs else ():
            assert argument.needs.holds(layer.args) in (True, False)


def has_type(value, hint):
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if origin is typing.Literal:
        return value in parts
    if origin in (tuple, list):
        return isinstance(value, origin) and all(has_type(item, parts[0]) for item in value)
    if origin is dict:
        return isinstance(value, dict) and all(has_type(item, parts[1]) for item in value.values())
    if parts:
        return any(has_type(value, part) for part in parts)
    return isinstance(value, (int, float) if hint is float else hint)


@pytest.mark.parametrize("name", OPERATORS)
def test_a_record_has_the_types_that_it_declares(name):
    """mypy takes the ports and the pattern's names on trust."""
    hints = typing.get_type_hints(OPERATORS[name].record)
    seen = set()
    for layer in layers_of(name):
        for key in hints.keys() & vars(layer.args).keys() - layer.operator.by_name.keys():
            assert has_type(getattr(layer.args, key), hints[key]), key
            seen.add(key)
    ports = {port.name for port in OPERATORS[name].declared.inputs}
    own = vars(OPERATORS[name].record).get("__annotations__", {}).keys() - Args.__annotations__.keys()
    assert ports & hints.keys() <= seen
    assert {key for key in own if key[0].isupper()} <= seen


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (
            "input: [B, 5]\noutput: [B, 3]\nlinear(bias=True)",
            {"in_features": 5, "out_features": 3, "bias": True},
        ),
        ("input: [B, T, 12]\nattention(3)", {"heads": 3}),
        ("input: [B, 3, 8, 8]\nmax_pool(2, padding=1)", {"kernel_size": 2, "padding": 1}),
        ("input: [B, T, 4]\nbatch_norm(axis=-1)", {"axis": -1, "num_features": 4}),
        ("input: [B, 105]\noutput: [B, 3, 5, 7]\nreshape(3)", {"shape": (3, 5, 7)}),
        ("input: [B, 3, 9, 9]\noutput: [B, 3, 2, 4]\nadaptive_avg_pool()", {"output_size": (2, 4)}),
        (
            'input: [B, 6]\noutput: [B, 2, 3]\nrearrange("b (h d) -> b h d")',
            {"equation": "b (h d) -> b h d", "sizes": {"h": 2, "d": 3}},
        ),
    ],
)
def test_a_layer_keeps_what_was_given_and_what_was_inferred(lines, expected):
    [step] = calls_in(netdsl.loads(lines).graph.root.body)
    assert step.operation.arguments == expected


def strings_in(kind):
    for file, tree in DECLARATIONS.items():
        yield from ((file, node) for node in ast.walk(tree) if isinstance(node, kind))


def test_all_code_that_a_declaration_names_exists():
    texts = {node.value for _, node in strings_in(ast.Constant) if isinstance(node.value, str)}
    targets = [text for text in texts if re.fullmatch(TARGET + r"[\w.]*", text)]
    assert len(targets) > 100
    for target in targets:
        if target.startswith("impl/"):
            file, name = target.split(":")
            assert name in [
                getattr(node, "name", "") for node in ast.parse((FOLDER / file).read_text()).body
            ], target
        else:
            head, *names = target.split(".")
            found = {"nn": torch.nn, "F": torch.nn.functional, "torch": torch}[head]
            for name in names:
                found = getattr(found, name)


def test_no_code_is_named_by_an_assembled_string():
    for file, node in strings_in(ast.JoinedStr | ast.BinOp):
        assert not re.match(f"f?['\"]{TARGET}", ast.unparse(node)), f"{file}, line {node.lineno}"


def test_the_index_finds_every_built_in_operator():
    for category, names in CATEGORIES.items():
        catalogue = _category(category)
        assert sorted(names.split()) == sorted(name for name in catalogue if name.isidentifier()), category
        assert all(built_in_versions(name) is versions for name, versions in catalogue.items()), category
