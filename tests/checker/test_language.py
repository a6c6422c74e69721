"""The language's rules, with built modules compared against plain torch."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import netdsl
from tests.support import assert_same, build, codes

VECTOR = "input: [B, 6]\n"


def keys(source, **options):
    return [
        key for key in netdsl.loads(source, **options).build(device="meta").state_dict() if "bias" not in key
    ]


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


@pytest.mark.parametrize(
    "expression",
    [
        "7 + 2 * 3 - 1",
        "2 ** 3 ** 2 // 100 % 7",
        "-2 ** 2 + 9",
        "int(7 / 2) + round(2.6)",
        "3 if 1 < 2 <= 2 and not None else 4",
        "0 or [] or 5",
        "len([1, 2] * 2 + [3]) + (1, 2, 3)[-1] + {'a': 2}['a']",
        "max([3, 9, 4]) - min(3, 2)",
        "len(range(2, 20, 3)) + [*reversed(range(4))][0] + len('abc'[1:])",
        "4 if 2 in (1, 2) and 'b' not in {'a': 1} and None is None else 1",
        "0x10 + 1_000 + int(1e1)",
    ],
)
def test_values_are_pythons(expression):
    assert netdsl.loads(f"{VECTOR}linear({expression})").outputs["out"].shape == ("B", eval(expression))


@pytest.mark.parametrize(
    ("call", "value"),
    [
        ("glu_width(256)", 680),
        ("glu_width(512)", 1368),
        ("glu_width(1)", 8),
        ("round_to(100, 16)", 96),
        ("int(sqrt(50))", 7),
    ],
)
def test_builtins(call, value):
    assert netdsl.loads(f"{VECTOR}linear({call})").outputs["out"].shape == ("B", value)


def test_loops_unpack_break_and_continue():
    source = """
        input: [B, 6]
        for i, (width, wanted) in enumerate(zip([2, 3, 4, 5], [True, False, True, True])):
            if not wanted:
                continue
            elif i == 3:
                break
            linear(width)
    """
    assert netdsl.loads(source).parameter_count == (6 * 2 + 2) + (2 * 4 + 4)


def test_omitted_inputs_in_one_statement_are_parallel():
    model = build(VECTOR + "tanh()\nlinear(4) + linear(4)\nrelu()")
    assert_same(model, lambda x: F.relu(model.n1(x.tanh()) + model.n2(x.tanh())), randn(2, 6))


def test_assignment_leaves_the_current_tensor_alone():
    model = build(VECTOR + "h = linear(6)\ny = x\nrelu() + y")
    assert_same(model, lambda x: F.relu(model.n0(x)) + x, randn(2, 6))


def test_out_is_the_result_if_it_is_bound():
    assert netdsl.loads(VECTOR + "out = linear(4)").outputs["out"].shape == ("B", 4)
    assert codes(VECTOR + "out = linear(4)\nrelu()") == ["E_UNUSED"]


def test_declaration_words_and_operator_names_are_ordinary_variables():
    source = (
        VECTOR
        + "param = 3\nrelu = relu()\nmax = 2\noutput = linear(relu, max(param, max))\ndtype = relu(output)"
    )
    assert netdsl.loads(source).outputs["out"].shape == ("B", 3)


def test_several_outputs_are_a_dict_in_declared_order():
    model = build(VECTOR + "output b\noutput a: [B, 2]\na = linear(x)\nb = tanh(x)")
    x = randn(2, 6)
    assert list(model(x)) == ["b", "a"]
    torch.testing.assert_close(model(x)["a"], model.n0(x))


def test_a_block_sees_outer_tensors_and_can_fill_an_outer_list():
    source = """
        input: [B, 6]
        kept = []
        gate = sigmoid(x)
        def block(h):
            kept.append(tanh(h) * gate)
            return relu(h), h * 2
        a, b = block(x)
        concat(a, b, *kept)
    """
    assert_same(build(source), lambda x: torch.cat([x.relu(), 2 * x, x.tanh() * x.sigmoid()], 1), randn(2, 6))


def test_an_annotation_binds_its_dimensions_afresh_in_each_call():
    source = """
        input: [B, 2, H, W]
        def tokens(x: [B, C, H, W]):
            reshape(C, H * W)
            reshape(C, H, W)
        tokens()
        avg_pool(2)
        tokens()
    """
    assert_same(build(source), lambda x: F.avg_pool2d(x, 2), randn(2, 2, 5, 8))


def test_layers_are_numbered_by_their_place_in_the_source():
    source = """
        param depth = 2
        input: [B, 6]
        def block(x):
            relu()
            linear(6)
        for _ in range(depth):
            for _ in range(2):
                block(name="h")
        linear(2)
    """
    assert keys(source) == [*(f"h.{i}.n1.weight" for i in range(4)), "n1.weight"]
    assert keys(source, params={"depth": 5})[-1] == "n1.weight"


def test_the_branches_of_a_loop_may_share_a_name():
    source = (
        VECTOR
        + "for i in range(3):\n    if i:\n        swiglu(4, name='h')\n    else:\n        linear(6, name='h')"
    )
    assert keys(source)[:2] == ["h.0.weight", "h.1.gate.weight"]
    assert codes(VECTOR + "for i in range(3):\n    relu(name='h')\n    tanh(name='h')") == ["E_NAME"]


def test_a_shared_block_is_one_module_wherever_it_is_called():
    source = """
        input a: [B, T, 6]
        input b: [B, 4, 6]
        def tower(x):
            linear(4)
            reshape(x.shape[1] * 2, 2)
        encode = shared(tower)
        def outer(x, f):
            return mean(f(x), 1)
        outer(a, encode) + mean(encode(b), 1)
    """
    model = build(source)
    assert keys(source) == ["encode.n0.weight"]

    def oracle(a, b):
        return sum(model.encode.n0(x).reshape(2, -1, 2).mean(1) for x in (a, b))

    assert_same(model, oracle, randn(2, 3, 6), randn(2, 4, 6))


def test_a_shared_block_must_run_the_same_layers():
    source = """
        input a: [B, 3, 6]
        input b: [B, 4, 6]
        def tower(x):
            relu() if x.shape[1] == 3 else tanh()
        f = shared(tower)
        concat(f(a), f(b))
    """
    assert codes(source) == ["E_CONSTRAINT"]


def test_one_call_of_a_shared_instance_decides_its_width_for_all():
    source = VECTOR + "output a: [B, 5]\noutput b\nf = shared(linear)\na = f(x)\nb = f(relu(x))"
    assert netdsl.loads(source).outputs["b"].shape == ("B", 5)


@pytest.mark.parametrize(
    "expression",
    [
        "x[:, 0]",
        "x[:, -1, 1:]",
        "x[..., :2] - x[..., -2:]",
        "x[:, 1:-1, ::2]",
        "x[:, None, :, 1:100]",
        "x[:, T // 2 :]",
        "1 - -x * 2 / 3",
        "x - (x - x[:, :1])",
        "x / (x[..., :1] * T)",
        "2 / x",
        "x @ x[:, :, :, None][:, 0]",
    ],
)
def test_arithmetic_and_slices_are_torchs(expression):
    source, x = f"input: [B, T, 6]\n{expression}", randn(2, 5, 6)
    assert_same(build(source), lambda x: eval(expression, {"x": x, "T": 5}), x)
    printed = netdsl.loads(source).outputs["out"].shape
    assert [eval(str(size), {"B": 2, "T": 5}) for size in printed] == list(build(source)(x).shape)


@pytest.mark.parametrize(
    ("call", "oracle"),
    [
        ("add(a, b)", torch.add),
        ("sub(a, b)", torch.sub),
        ("mul(a, b)", torch.mul),
        ("matmul(a, b)", torch.matmul),
        ("broadcast_add(a[:, :1], b[..., :1])", lambda a, b: a[:, :1] + b[..., :1]),
        ("broadcast_mul(a[:, :1], b[..., :1])", lambda a, b: a[:, :1] * b[..., :1]),
        ("where(a[..., :1], a, b)", lambda a, b: torch.where(a[..., :1] > 0, a, b)),
    ],
)
def test_arithmetic_operators(call, oracle):
    assert_same(
        build(f"input a: [B, 3, 3]\ninput b: [B, 3, 3]\n{call}"), oracle, randn(2, 3, 3), randn(2, 3, 3)
    )


def test_an_omitted_width_is_never_inferred_to_stretch():
    assert netdsl.loads(VECTOR + "x * linear()").parameter_count == 42
    assert netdsl.loads(VECTOR + "output: [B, 4]\nlinear() * linear(1)").parameter_count == 28 + 7


def test_init_and_trainable_reach_the_weights_that_they_name():
    source = """
        input: [B, 64]
        def block(x):
            linear(64, init={"bias": 2})
            linear(64, trainable={"bias": False})
        for _ in range(2):
            block(name="h", init={"*.bias": 0, "*.weight": normal(std=3.0)})
        linear(64, init={"weight": orthogonal()}, trainable=False, name="head")
    """
    torch.manual_seed(0)
    model = netdsl.loads(source).build()
    for block in model.h:
        assert block.n0.bias.eq(2).all() and block.n1.bias.eq(0).all()
        assert block.n1.weight.std().item() == pytest.approx(3, rel=0.1)
    torch.testing.assert_close(model.head.weight @ model.head.weight.T, torch.eye(64), atol=1e-5, rtol=0)
    frozen = [name for name, weight in model.named_parameters() if not weight.requires_grad]
    assert frozen == ["h.0.n1.bias", "h.1.n1.bias", "head.weight", "head.bias"]


@pytest.mark.parametrize(
    ("scheme", "oracle"),
    [
        ("uniform(-0.5, 0.25)", lambda w: nn.init.uniform_(w, -0.5, 0.25)),
        (
            "truncated_normal(std=0.5, a=-0.5, b=0.5)",
            lambda w: nn.init.trunc_normal_(w, std=0.5, a=-0.5, b=0.5),
        ),
        ("xavier_normal(gain=2)", lambda w: nn.init.xavier_normal_(w, 2)),
        ("xavier_uniform()", nn.init.xavier_uniform_),
        ("kaiming_normal(mode='fan_out')", lambda w: nn.init.kaiming_normal_(w, mode="fan_out")),
        ("kaiming_uniform(nonlinearity='tanh')", lambda w: nn.init.kaiming_uniform_(w, nonlinearity="tanh")),
    ],
)
def test_init_schemes_are_torchs(scheme, oracle):
    network = netdsl.loads(f"{VECTOR}linear(4, init={{'weight': {scheme}}})")
    torch.manual_seed(0)
    ours = network.build().n0.weight
    torch.manual_seed(0)
    torch.testing.assert_close(ours, oracle(nn.Linear(6, 4).weight))


@pytest.mark.parametrize("tie", ["'first'", "{'weight': 'first.weight'}"])
def test_a_tie_shares_the_tensor_and_decides_the_width(tie):
    network = netdsl.loads(
        f"{VECTOR}a = linear(x, 5, name='first')\nconcat(a, linear(x, tie={tie}, name='second'))"
    )
    model = network.build()
    assert model.second.weight is model.first.weight
    assert network.parameter_count == sum(weight.numel() for weight in model.parameters()) == 40


def test_a_tie_may_point_ahead_and_out_of_a_block():
    source = (
        VECTOR
        + "def block(x):\n    linear(tie='last')\nblock(name='b')\nlinear(6, name='last')\noutput: [B, 6]"
    )
    model = netdsl.loads(source + "\n").build()
    assert model.b.n0.weight is model.last.weight


def test_options_replace_declarations():
    source = (
        "param n = 2\nparam m = n * 2\ninput ids: int64[B, T]\noutput: [B, T, 3]\nembedding(9, m)\nlinear()"
    )
    network = netdsl.loads(
        source, params={"n": 5}, dims={"T": 7}, output_shape="B, T, 4", dtype=torch.float16
    )
    assert network.params == {"n": 5, "m": 10}
    assert network.outputs == {"out": (("B", 7, 4), "float16")}
    assert (
        netdsl.loads(source, input_shape=("N", "T"), output_shape=("N", "_", 3)).inputs["ids"].dtype
        == "int64"
    )


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({"params": {"m": 1}}, "E_NAME"),
        ({"params": {"n": "2"}}, "E_ARGUMENT"),
        ({"dims": {"T": 2}}, "E_NAME"),
        ({"dims": {"B": 0}}, "E_ARGUMENT"),
        ({"dtype": "int8"}, "E_DTYPE"),
        ({"input_shape": "B,,"}, "E_SYNTAX"),
    ],
)
def test_bad_options_are_errors(options, code):
    assert codes("param n = 2\n" + VECTOR + "linear(n)", **options) == [code]


def test_imports_give_blocks_and_values_and_skip_the_other_files_network(tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/sizes.net").write_text("hidden = 5\n")
    library = (
        'from "sizes.net" import hidden\ninput: [B, 9]\n'
        "def mlp(x):\n    linear(hidden)\nh = mlp()\nlinear(h, 77)\n"
    )
    (tmp_path / "lib/blocks.net").write_text(library)
    (tmp_path / "main.net").write_text(
        f'from "lib/blocks.net" import mlp as block, hidden\n{VECTOR}block()\nlinear(hidden)'
    )
    assert netdsl.load(tmp_path / "main.net").parameter_count == 35 + 30


def test_a_warning_can_be_allowed_on_its_line():
    source = "input: [B, 3, 9, 9]\nconv(4, 2, stride=2)"
    assert codes(source) == ["W_DROPPED"]
    assert codes(source + "  # allow: W_DROPPED") == []
    assert codes(source + "  # allow: W_AXIS") == ["W_DROPPED"]


def test_settings_inside_a_composite_reach_every_use(tmp_path):
    (tmp_path / "zeroed.net").write_text("def zeroed(x):\n    x + linear(init={'*': 0}, name='fc')\n")
    (tmp_path / "zeroed.py").write_text(
        "from netdsl.operators import Operator\n"
        "class Zeroed(Operator):\n"
        "    identity, ports, block = 'zeroed@1', 'x[B, D] -> out[B, D]', 'zeroed.net:zeroed'\n"
    )
    model = netdsl.loads(VECTOR + "zeroed()\nzeroed()", plugins=[tmp_path / "zeroed.py"]).build()
    x = torch.randn(2, 6)
    torch.testing.assert_close(model(x), x)
