"""The module computes what the program says."""

import pytest
import torch
from torch.testing import assert_close

import netdsl
from netdsl.operators.registry import Registry
from netdsl.runtime.inputs import example_inputs
from netdsl.shapes.sampling import sample_sizes
from tests.support import assert_same, build, codes, diagnostics


def shape(source, **options):
    return netdsl.loads(source, **options).outputs["out"].shape


@pytest.mark.parametrize(
    "body",
    [
        "def f(x, skips):\n    skips += [linear(x, 4)]\n    return skips[-1]\nskips = [x]\nh = f(x, skips)",
        "def f(x, s):\n    return linear(x, 4), s\nskips = [x]\nh, same = f(x, skips)\nsame.append(h)",
        "def f(x, d):\n    return linear(x, 4), d\nskips = [x]\nh, e = f(x, {0: skips})\ne[0] += [h]",
        "h = relu(x)\nskips = same = [x]\nsame *= 2",
    ],
)
def test_lists_of_tensors_alias(body):
    assert shape(f"input x: [B, 4]\n{body}\nconcat(h, *skips)") == ("B", 12)


def test_a_tensor_is_itself_inside_a_block():
    source = "input: [B, 4]\ndef f(a, b):\n    linear(a, 2 if a is b and a is x else 3)\nf(x, x)"
    assert shape(source) == ("B", 2)


@pytest.mark.parametrize(
    ("body", "code"),
    [
        ("a = [1]\nfor v in a:\n    a += a", "E_LIMIT"),
        ("d = {0: 1}\nfor k in d:\n    d[k + 1] = 1", "E_ARGUMENT"),
        ("for a, b in zip([1], [1, 2], strict=True):\n    pass", "E_ARGUMENT"),
        ("a, b = 1, 2\na, b += 1, 2", "E_SYNTAX"),
        ("for f in [relu, None]:\n    f()", "E_OPERATOR"),
    ],
)
def test_what_python_refuses_is_refused(body, code):
    assert codes(f"input: [B, 4]\n{body}\nrelu()") == [code]


def test_a_param_is_recorded_before_the_program_changes_it():
    network = netdsl.loads("param depths = [1]\ninput: [B, 4]\ndepths += [2]\nlinear(sum(depths))")
    assert network.params == {"depths": [1]}
    assert network.outputs["out"].shape == ("B", 3)


@pytest.mark.parametrize(
    ("body", "wanted"),
    [
        ("linear(sum(depths))", ("B", 4, 3)),
        ("n = sum((*depths, 4))\nlinear(n)", ("B", 4, 7)),
        ("linear(sum([1, 2]) + sum(range(3), 1))", ("B", 4, 7)),
        ("linear(abs(-2) + int(exp(2) + log(3)))", ("B", 4, 10)),
        ("sum(depths)", ("B",)),
        ("relu(sum((1, 2)))", ("B",)),
        ("relu(sum(dim=depths))", ("B",)),
        ("relu(sum(1))", ("B", 5)),
        ("relu(abs())", ("B", 4, 5)),
    ],
)
def test_numbers_give_numbers_and_axes_give_layers(body, wanted):
    assert shape(f"param depths = [1, 2]\ninput: [B, 4, 5]\n{body}") == wanted


@pytest.mark.parametrize("call", ["mean(depths)", "amax(depths)", "tanh(0.5)", "sum([x, x])"])
def test_a_layer_is_not_mistaken_for_arithmetic(call):
    assert codes(f"param depths = [1, 2]\ninput: [B, 4, 5]\nrelu() * (0.1 / {call})") == ["E_ARGUMENT"]


def test_a_free_dimension_that_cancels_out_is_named():
    (error,) = diagnostics("param k = 0\ninput: [B, 4 + k * T]\nrelu()")
    assert "T cancels out" in error.message


@pytest.mark.parametrize("other", [":, 0, ...", ":, :, 1", "..., 0, :"])
def test_calls_of_one_block_may_cut_different_axes(other):
    source = f"def pick(x, last):\n    return x[:, ..., 0] if last else x[{other}]\n"
    result = "pick(x, True) + pick(x, False)"
    variables = {}
    exec(source, variables)
    model = build(f"input x: [B, 4, 4]\n{source}{result}")
    assert_same(model, eval(f"lambda x: {result}", variables), torch.randn(2, 4, 4).double())


EXAMPLES_FROM_INTS = [
    example
    for operator in Registry().operators()
    for example in operator.examples
    if "int64" in example or operator.declared.outputs[0].dtype == "compute"
]


@pytest.mark.parametrize(
    "source", [*EXAMPLES_FROM_INTS, 'input: [B, 3]\ncoordinate_grid(cast("float32"), 2, 2)']
)
def test_tensors_made_from_sizes_or_ints_follow_the_models_dtype(source):
    network = netdsl.loads(source)
    inputs = example_inputs(network, sample_sizes(network.graph.free, network.graph.requirements))
    inputs = [x.bfloat16() if x.is_floating_point() else x for x in inputs]
    is_float = network.outputs["out"].dtype == "float32"
    assert network.build().bfloat16()(*inputs).dtype == (torch.bfloat16 if is_float else torch.int64)


def test_channels_are_the_features_when_the_length_happens_to_match():
    model, x = build("input: [B, 3, 2]\nlinear(3)\nprelu(3)"), torch.randn(2, 3, 2).double()
    h = model.n0(x)
    assert_close(model(x), torch.where(h > 0, h, h * model.n1.weight))
