"""Functions, reductions, indexing and transforms, against the same thing written in torch."""

import math  # noqa: F401
import random

import onnxruntime
import pytest
import torch
import torch.nn.functional as F  # noqa: F401

import netdsl
from netdsl.printer.program import print_net
from netdsl.runtime.exporting import ExportError, export
from tests.support import assert_same, build, diagnostics

INPUTS = {
    "x": "[B, T, 6]",
    "y": "[B, T, 6]",
    "image": "[B, 2, T, 6]",
    "i": "int64[B, T, 2]",
    "small": "int32[B, T, 2]",
    "e": "int64[E]",
    "m": "bool[B, T, 1]",
}


def program(expression):
    names = [name for name in INPUTS if name in compile(expression, "", "eval").co_names]
    return names, "".join(f"input {name}: {INPUTS[name]}\n" for name in names) + f"out = {expression}\n"


def tensors(names, batch=3):
    torch.manual_seed(0)
    made = {name: torch.rand(batch, 5, 6).double() + 0.1 for name in "xy"}
    made |= {"image": torch.randn(batch, 2, 5, 6).double(), "m": torch.rand(batch, 5, 1) > 0.5}
    made |= {"i": torch.randint(5, (batch, 5, 2)), "e": torch.randint(3, (7,))}
    return [(made | {"small": made["i"].int()})[name] for name in names]


FUNCTIONS = [
    "sin",
    "cos",
    "tan",
    "atan",
    "sqrt",
    "rsqrt",
    "erf",
    "log2",
    "log1p",
    "expm1",
    "floor",
    "ceil",
    "sign",
]
#: Each with the same in torch.
CASES = {
    **{f"{name}(x)": f"x.{name}()" for name in FUNCTIONS},
    "pow(x, 2.5) + pow(2, 3)": "x**2.5 + 8",
    "maximum(x, y[:, :1]) + minimum(x, y)": "torch.maximum(x, y[:, :1]) + torch.minimum(x, y)",
    "maximum(0.5, x) + 2 * minimum(a=x, b=0.7)": "x.clamp(min=0.5) + 2 * x.clamp(max=0.7)",
    "where(m, x, 0) + where(m, 0.1, y)": "x * m + y * ~m + m.double() * 0.1",
    "where(x > y, b=x, a=T)": "torch.where(x > y, 5, x)",
    "where(m, x[:, :1], y[..., :1])": "torch.where(m, x[:, :1], y[..., :1])",
    "where(m, 0.1, 2)": "m.double() * 0.1 + 2 * ~m",
    "where(m, 3, -100)": "m * 103 - 100",
    "where(m, False, True)": "~m",
    'masked_fill(x, x < amax(x, -1, keepdim=True), "-inf")': "x.where(x == x.amax(-1, True), -math.inf)",
    "var(x, -1) + std(y, 2, correction=0)": "x.var(-1) + y.std(2, correction=0)",
    "var(x) + logsumexp(y) + norm(x)": "x.var() + y.exp().sum().log() + x.norm()",
    "norm(x, 3, (1, 2), keepdim=True)": "(x**3).sum((1, 2), True) ** (1 / 3)",
    "prod(x, 1)": "x.log().sum(1).exp()",
    "prod(small, 1)": "small.long().prod(1)",
    "argmax(x, 1) - argmin(x, -2)": "x.max(1)[1] - x.min(1)[1]",
    "any(x > 1, -1) & ~all(x > 0.2, 2)": "(x.amax(-1) > 1) & (x.amin(-1) <= 0.2)",
    "cumsum(x, 1)": "torch.ones(5, 5).double().tril() @ x",
    "cumsum(m, 0)": "m.long().cumsum(0)",
    "topk(x, 2, 1, False)[0]": "x.sort(1)[0][:, :2]",
    "topk(x, T - 1, 1)[1]": "x.argsort(1, True)[:, :4]",
    "gather(y, 2, sort(x, descending=True)[1])": "y.take_along_dim((-x).argsort(), 2)",
    "argsort(x, 1)": "x.sort(1)[1]",
    "gather(x, 1, small)": "x[..., :2].take_along_dim(small.long(), 1)",
    "scatter_add(x, 1, i, y[..., :2])": "x.scatter_add(1, i, y[..., :2])",
    "scatter(x, 2, argsort(x), y)": "y.gather(2, x.argsort().argsort())",
    "index_add(x, 0, e, y[e])": "x + y * torch.bincount(e, minlength=3)[:, None, None]",
    "index_add(x, 2, e, y[..., e])": "x + y * torch.bincount(e, minlength=6)",
    "one_hot(small, 6)": "torch.eye(6).long()[small]",
    "flip(x, 1, -1)": "x[:, [4, 3, 2, 1, 0]][..., [5, 4, 3, 2, 1, 0]]",
    "unfold(x, 1, 3, 2)": "torch.stack([x[:, :3].mT, x[:, 2:].mT], 1)",
    "tril(x, -1) - triu(y)": "x.tril(-1) - y.triu()",
    "rfft(x)[0] - 2 * rfft(x)[1]": "torch.fft.rfft(x).real - 2 * torch.fft.rfft(x).imag",
    'rfft(image, (4, 9), (3, 2), "ortho")[1]': 'torch.fft.rfftn(image, (4, 9), (3, 2), "ortho").imag',
    "irfft(*rfft(image, dim=(2, 3)), (T, 6), (2, 3))": "image * 1",
    "irfft(*rfft(x, dim=1), T, 1)": "x * 1",
    "irfft(x, y)": "torch.fft.irfft(torch.complex(x, y))",
    'interpolate(image, (T + 2, 3), mode="bicubic")': 'F.interpolate(image, (7, 3), mode="bicubic")',
    "interpolate(image, size=4)": "F.interpolate(image, (4, 4))",
    "x[:, ::-1, 4:1:-2]": "x.flip(1)[..., [4, 2]]",
    "x[:, T - 2 :: -1]": "x[:, :4].flip(1)",
    "x[arange(B), argmax(i[..., 0], 1)]": "x[torch.arange(3), i[..., 0].argmax(1)]",
    "tensor([0.1, 0.2, 0.3, 0.4, 0.5])[i]": "(i + 1).double() / 10",
    "masked_fill(x, triu(arange(T)[:, None] < arange(6)), 0)": "x.tril()",
    "x[:, amax(e), ::-1] + y[amin(e), tensor(3)]": "x[:, int(e.max())].flip(1) + y[int(e.min()), 3]",
    "x[amax(e), [1, 0], None, amin(e) - 3]": "x[int(e.max()), [1, 0], None, int(e.min()) - 3]",
    "x[..., [True, False, False] * 2]": "x[..., ::3]",
    "(i + 2**30) @ transpose(i, 1, 2) * 2**20": "((i + 2**30)[:, :, None] * i[:, None]).sum(-1) * 2**20",
    "x[e, 1:, e]": "x[e, 1:, e]",
}


@pytest.mark.parametrize("expression", CASES)
def test_values_and_gradients(expression):
    names, source = program(expression)
    model, inputs = build(source), tensors(names)

    def oracle(*inputs):
        return eval(CASES[expression], globals() | dict(zip(names, inputs, strict=True)))

    assert_same(model, oracle, *inputs)
    printed = build(print_net(netdsl.loads(source, dtype="float64").graph))
    torch.testing.assert_close(printed(*inputs), oracle(*inputs))


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize(
    "expression", [text for text in CASES if "e" not in program(text)[0] and "(B)" not in text]
)
def test_an_empty_batch(expression):
    names, source = program(expression)
    model = build(source)
    shape = model(*tensors(names)).shape
    assert model(*tensors(names, 0)).shape == ((0, *shape[1:]) if shape else ())


@pytest.mark.filterwarnings("ignore:W_AXIS")
def test_random_subscripts_are_those_of_torch():
    rng, x, passed = random.Random(0), torch.rand(3, 4, 5, 3), 0
    indices = {"i": torch.tensor([2, 0]), "j": torch.tensor([-1, 1]), "k": torch.tensor([[0, 1], [2, 2]])}
    indices["s"] = torch.tensor(-2)
    items = [":", ":", ":", "1:", "::2", "0", "-1", "None", "...", "[1, 0]", "[-1]", "i", "i", "j", "k", "s"]
    for _ in range(250):
        text = f"x[{', '.join(rng.choices(items, k=rng.randint(1, 4)))}]"
        names = [name for name in indices if name in text]
        lines = [f"input {name}: int64{list(indices[name].shape)}" for name in names]
        source = "\n".join(["input x: [3, 4, 5, 3]", *lines, text])
        if not any(found.severity == "error" for found in diagnostics(source)):
            net, expected = netdsl.loads(source), eval(text, {"x": x} | indices)
            assert tuple(net.outputs["out"].shape) == expected.shape, text
            assert torch.equal(net.build()(x, *[indices[name] for name in names]), expected), text
            passed += 1
    assert passed > 60


def test_negative_steps_are_those_of_python():
    ends, items = (None, -7, -2, -1, 0, 1, 3, 7), list(range(5))
    cuts = [(a, b, step) for a in ends for b in ends for step in (-1, -2) if items[a:b:step]]
    source = "input: int64[B, 5]\nconcat(" + ", ".join("x[:, {}:{}:{}]".format(*cut) for cut in cuts) + ")"
    assert build(source)(torch.tensor([items])).tolist() == [[n for cut in cuts for n in items[slice(*cut)]]]


def test_numbers_stay_numbers():
    for name in FUNCTIONS:
        expected = getattr(torch.tensor(0.75, dtype=torch.float64), name)()
        found = build(f"input: [B, 1]\nx * {name}(0.75)")(torch.ones(1, 1).double())
        torch.testing.assert_close(found[0, 0], expected)
    assert (
        netdsl.loads(
            "input: [B, 1]\nassert any([0, 2]) and not all([0, 2])\nlinear(floor(2.5))"
        ).parameter_count
        == 4
    )


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_integers_stay_exact_in_16_bits(dtype):
    source = "input ids: int64[B, T]\nn = cumsum(ids != 0, 1)\nwhere(n > 2, n * n + ids // 3 - n**2 % 7, 0)"
    ids, n = torch.full((1, 5000), 70_001), torch.arange(1, 5001)[None]
    expected = (n * n + 23_333 - n * n % 7) * (n > 2)
    with torch.autocast("cpu", getattr(torch, dtype)):
        assert torch.equal(build(source, "float32")(ids), expected)
    assert torch.equal(build(source, dtype)(ids), expected)


def test_messages_in_16_bits_are_added_to_nodes_in_32():
    model = build("input x: [N, 4]\ninput e: int64[E]\nindex_add(x, 0, e, linear(x, 4)[e])", "float32")
    x, e = torch.randn(3, 4), torch.tensor([2, 2, 0])
    with torch.autocast("cpu", torch.bfloat16):
        found = model(x, e)
    torch.testing.assert_close(found, model(x, e), atol=0.05, rtol=0.05)


@pytest.mark.parametrize(
    ("expression", "code", "message"),
    [
        ("x[y]", "E_DTYPE", "an index is int64 or int32"),
        ("x[m]", "E_DTYPE", "an index is int64 or int32"),
        ("x[..., [0, 6]]", "E_CONSTRAINT", "index 6 is out of range"),
        ("x[..., [-7]]", "E_CONSTRAINT", "index -7 is out of range"),
        ("x[..., tensor([0, 6])]", "E_CONSTRAINT", "index 6 is out of range"),
        ("x[..., arange(6) + 1]", "E_CONSTRAINT", "index 6 is out of range"),
        ("x[..., 2 * arange(4)]", "E_CONSTRAINT", "index 6 is out of range"),
        ("x[..., arange(3) - 7]", "E_CONSTRAINT", "index -7 is out of range"),
        ("x[..., 6 - arange(3)]", "E_CONSTRAINT", "index 6 is out of range"),
        ("x[..., arange(7)[None]]", "E_CONSTRAINT", "index 6 is out of range"),
        ("index_add(x, 2, arange(-1, 5), y)", "E_CONSTRAINT", "index -1 is out of range"),
        ("x * cast(one_hot(tensor(6), 6))", "E_CONSTRAINT", "index 6 is out of range"),
        ("x[..., [0.5]]", "E_ARGUMENT", "an index is an int"),
        ("x[..., []]", "E_ARGUMENT", "an index is an int"),
        ("x[:, ::0]", "E_ARGUMENT", "other than 0"),
        ("x[::-1]", "E_CONSTRAINT", "the batch"),
        ("x[e, i]", "E_CONSTRAINT", "differ in rank"),
        ("x[..., tensor(6)]", "E_CONSTRAINT", "index 6 is out of range"),
        ("x[..., [True, False]]", "E_CONSTRAINT", "the mask has 2 entries"),
        ("x[..., [False] * 6]", "E_CONSTRAINT", "leaves nothing"),
        ("x[..., [True, 1]]", "E_ARGUMENT", "an index is an int"),
        ("i @ x", "E_DTYPE", "one dtype"),
        ("cross_entropy(x[:, 0], full(B, 6))", "E_CONSTRAINT", "index 6 is out of range"),
        ("image[:, e, :, e]", "E_CONSTRAINT", "before the batch"),
        ("x[:, i]", "W_AXIS", "every example"),
        ("gather(x, 1, y)", "E_DTYPE", "int64 or int32"),
        ("gather(x, 1, i[..., 0])", "E_CONSTRAINT", "rank 3"),
        ("gather(x[..., :1], 1, i)", "E_CONSTRAINT", "`index` has 2"),
        ("gather(x, 3, i)", "E_ARGUMENT", "no axis 3"),
        ("scatter_add(x, 1, i, y)", "E_CONSTRAINT", "`src` has size 6"),
        ("scatter_add(x, 1, i, i)", "E_DTYPE", "one dtype"),
        ("index_add(x, 1, i, y)", "E_CONSTRAINT", "rank 1"),
        ("index_add(x, 0, e, y[e, :, 1:])", "E_CONSTRAINT", "`source` has size 5"),
        ("one_hot(x, 3)", "E_DTYPE", "int64 or int32"),
        ("topk(x, 7)[0]", "E_CONSTRAINT", "has 6 values"),
        ("unfold(x, 2, 7, 1)", "E_CONSTRAINT", "a window is 7 long"),
        ("var(x[..., :1], -1)", "E_CONSTRAINT", "needs 2 values"),
        ("masked_fill(x[..., :1], x > 0, 0)", "E_CONSTRAINT", "larger than"),
        ("masked_fill(i, m, 0.5)", "E_ARGUMENT", "not a whole number"),
        ("where(m, x)", "E_ARGUMENT", "missing its input `b`"),
        ("where(m, x, None)", "E_ARGUMENT", "missing its input `b`"),
        ("where(m, x, [1])", "E_ARGUMENT", "must be a number"),
        ("where(m, i, 0.5)", "E_ARGUMENT", "not a whole number"),
        ("x * maximum(1, 2)", "E_ARGUMENT", "needs a tensor"),
        ("x * sqrt(-1)", "E_ARGUMENT", "not defined at -1"),
        ("pow(2, x)", "E_ARGUMENT", "the base of `pow`"),
        ("sin(i)", "E_DTYPE", "a float tensor"),
        ("rfft(x, 4, (1, 2))[0]", "E_ARGUMENT", "one length for each"),
        ("irfft(x[..., :1], y[..., :1])", "E_CONSTRAINT", "needs 2 frequencies"),
        ("interpolate(image, (2, 2, 2))", "E_ARGUMENT", "lists 3 axes"),
    ],
)
@pytest.mark.filterwarnings("ignore:W_AXIS")
def test_mistakes(expression, code, message):
    first = diagnostics(program(expression)[1])[0]
    assert first.code == code and message in first.message


def test_onnx_runtime_agrees_at_other_sizes(tmp_path):
    source = """
input x: [B, T, 6]
keep = where(x > 0, x < 1, cumsum(x < 0, 1) % 2 == 0)
h = masked_fill(x[:, ::-1], ~keep, 0) ** 2
real, imag = rfft(gather(h, 1, argsort(x, 1)), dim=(1, 2), norm="ortho")
irfft(real[..., :2], imag[..., :2], 7) + h[..., [0]]
"""
    model = build(source, "float32")
    export(model, path := tmp_path / "m.onnx")
    session = onnxruntime.InferenceSession(path)
    for x in (torch.randn(1, 1, 6), torch.randn(2, 7, 6)):
        (found,) = session.run(None, {"x": x.numpy()})
        torch.testing.assert_close(torch.from_numpy(found), model(x), atol=1e-4, rtol=1e-4)


def test_onnx_refuses_an_inverse_transform_of_a_free_length(tmp_path):
    with pytest.raises(ExportError, match="with a free length"):
        export(build("input: [B, T]\nirfft(*rfft(), T)", "float32"), tmp_path / "m.onnx")


def test_positions_from_a_padding_id_generate_what_the_whole_sequence_gives():
    source = """
input ids: int64[B, T]
keep = cast(ids != 0, "int64")
h = embedding(cumsum(keep, 1) * keep, 32, 8) + embedding(ids, 5, 8)
h += embedding(expand(arange(T), B, -1) + ones(T, dtype="int64"), 32, 8)
linear(cumsum(sin(h), 1) + 9 * cumprod(cos(h), 1), 5)
"""
    torch.manual_seed(0)
    model = netdsl.loads(source, dtype="float64").build(generate=True).eval()
    for weight in model.parameters():
        weight.detach().normal_()
    prompts = [torch.tensor([1, 0, 3, 2]), torch.tensor([4])]
    for ids, found in zip(prompts, model.generate(prompts, 6, temperature=0), strict=True):
        for _ in range(6):
            ids = torch.cat([ids, model(ids[None])[:, -1].argmax(-1)])
        assert torch.equal(found, ids)


@pytest.mark.parametrize(
    "layer",
    [
        "h[:, ::-1]",
        "flip(1)",
        "sort(1)[0]",
        "tril()",
        "h[ids[:, 0]]",
        "cumsum(0)",
        "h + rfft(h, 14)[0] + h[:, [0]]",
        "gather(h, 1, argsort(h))",
        "irfft(*rfft(dim=1), T, 1)",
        "h - var(1, keepdim=True, correction=0)",
    ],
)
def test_what_reads_later_positions_or_other_examples_does_not_generate(layer):
    net = netdsl.loads(f"input ids: int64[B, T]\nh = embedding(5, 8)\nlinear({layer}, 5)")
    with pytest.raises(netdsl.CheckError):
        net.to_python(generate=True)


def test_shifted_positions_must_fit_their_table():
    network = netdsl.loads("input: [B, T, 4]\nx + embedding(arange(T) + 2, 10, 4)")
    assert network.requires == ["T <= 8"]
    assert network.build()(torch.zeros(1, 8, 4)).shape == (1, 8, 4)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("one_hot(ids, 3)", lambda ids: torch.eye(3, dtype=torch.int64)[ids]),
        ("scatter(cumsum(ids, 1), 1, ids, ids)", lambda ids: ids.cumsum(1).scatter(1, ids, ids)),
        ("index_add(cumsum(ids, 1), 1, arange(T), ids)", lambda ids: ids.cumsum(1) + ids),
        ("ids @ arange(T)", lambda ids: ids @ torch.arange(3)),
    ],
)
def test_an_int64_input_takes_int32_where_torch_would_not(text, expected):
    model, ids = netdsl.loads(f"input ids: int64[B, T]\n{text}").build(), torch.tensor([[2, 0, 1]])
    torch.testing.assert_close(model(ids.int()), expected(ids))
