"""The promise, on random programs with optional inputs. PROGRAMS=20000 makes it a long run."""

import os
import re
from itertools import combinations
from random import Random

import pytest
import torch
from torch.utils._pytree import tree_leaves

import netdsl
from netdsl.ir.verifier import verify
from netdsl.runtime.inputs import example_inputs
from netdsl.shapes.dims import evaluate
from netdsl.shapes.sampling import sample_sizes
from tests.soundness import properties
from tests.soundness.programs import OPERATORS, write_program
from tests.support import build, codes, diagnostics

PROGRAMS = int(os.environ.get("PROGRAMS", "200"))
SHAPES = {"keep": "bool[B, T]", "gain": "[B, T, 4]", "memory": "[B, S, 4]"}


def subsets(names):
    return [chosen for size in range(len(names) + 1) for chosen in combinations(names, size)]


class Writer:
    """Branches on optional inputs at any depth. Layers with weights have names, for the oracle's sake."""

    def __init__(self, random):
        self.random, self.serial, self.blocks = random, 0, []

    def name(self):
        self.serial += 1
        return f'name="w{self.serial}"'

    def statement(self, depth, in_loop):
        pick, name = self.random.choice, self.name()
        tested, mask = pick(list(SHAPES)), pick(["keep", "None if gain is None else keep"])
        forms = [
            [f"x = linear(x, 4, {name})"],
            [f"x = x + attention(x, 2, mask=keep, {name})"],
            [f"x = transformer_block(x, 2, mask={mask}, {name})"],
            [f"x = attention(x, 2, mask=None if keep is None else keep[:, None], {name})"],
            [f"x = x + pool_tokens(x, {name})[:, None] * (2 if {tested} is None else T)"],
            ["if gain is not None:", "    x = x * gain"],
            ["if memory is not None:", f"    x = cross_attention(x, memory, 2, {name}) * S"],
            [pick(["x = once(x)", "x = once_masked(x)", "x = once_masked(x, keep)"])],
            [f"x = scaled(x, {pick(['gain', 'None', 'None if keep is None else x'])}, {name})"],
            [
                "for e in (gain, memory, x):",
                "    if e is not None:",
                "        x = x + dropout(tanh(mean(e, 1)))[:, None]",
            ],
            [
                "for e in [e for e in (memory, gain) if e is not None]:",
                "    x = x * softmax(e[:, :1]) + once(x)",
            ],
            [
                "for i, e in enumerate((memory, x, gain)):",
                "    if e is not None:",
                f'        x = x + linear(e[:, :1], 4, name=f"each{self.serial}{pick("._")}{{i}}")',
            ],
            [f"x = (linear(x, 4, {name}) if {tested} is None else linear(tanh(x), 4, {name}))"],
        ]
        kind = self.random.random()
        if not depth or kind < 0.5:
            return pick(forms[:-2] if in_loop else forms)
        if kind < 0.7:
            arms = [indented(self.body(depth - 1, in_loop)) for _ in range(2)]
            return [f"if {tested} is {pick(['None', 'not None'])}:", *arms[0], "else:", *arms[1]]
        if kind < 0.8:
            return ["for _ in range(2):", *indented(self.body(depth - 1, True))]
        block = f"block{self.serial}"
        self.blocks += [f"def {block}(x, keep):", *indented([*self.body(depth - 1, False), "return x"])]
        return [f"x = {block}(x, keep, {name})"]

    def body(self, depth, in_loop):
        return [line for _ in range(self.random.randint(1, 3)) for line in self.statement(depth, in_loop)]


def indented(lines):
    return [f"    {line}" for line in lines]


PRELUDE = """
def scaled(x, by):
    x = linear(x, 4, name="inner")
    return x if by is None else x * linear(by, 4, name="by")
def masked(x, keep=None):
    return attention(x, 2, mask=keep, name="inner")
once, once_masked = shared(linear, 4, name="once"), shared(masked, name="masked")
"""


@pytest.mark.parametrize("seed", range(PROGRAMS // 10))
def test_each_variant_is_the_program_with_its_inputs_written_in(seed):
    writer = Writer(Random(seed))
    lines = writer.body(3, False)
    body = "\n".join([PRELUDE, *writer.blocks, *lines, "y = x", ""])
    unused = " ".join(found.message for found in diagnostics(program(dict.fromkeys(SHAPES, " = None"), body)))
    names = [name for name in SHAPES if f"the input `{name}`" not in unused]
    source = program(dict.fromkeys(names, " = None"), body)
    verify(netdsl.loads(source).graph)
    model = build(source)
    assert netdsl.loads(source).parameter_count == sum(weight.numel() for weight in model.parameters())
    x, keys = torch.randn(2, 3, 4).double(), set()
    tensors = {"keep": torch.tensor([[1, 1, 0], [0, 1, 1]]) > 0, "gain": x.cos(), "memory": x[:, :2].sin()}
    for given in subsets(names):
        # As outputs, the given inputs are never unused.
        oracle = build(program(dict.fromkeys(given, ""), "".join(f"output {n}\n" for n in given) + body))
        keys |= oracle.state_dict().keys()
        assert not oracle.load_state_dict(model.state_dict(), strict=False).missing_keys
        inputs = {name: tensors[name] for name in given}
        torch.testing.assert_close(model(x, **inputs), tree_leaves(oracle(x, **inputs))[0], msg=source)
    assert keys == model.state_dict().keys()


def program(inputs, body):
    lines = [
        f"input {name}: {shape}{inputs[name]}" if name in inputs else f"{name} = None"
        for name, shape in SHAPES.items()
    ]
    return "\n".join(["input x: [B, T, 4]", *lines, "output y", body])


def with_optional_inputs(source, random):
    """Makes optional each input that may be, and leaves the last statement to one more."""
    inputs = re.findall(r"^input .*\n", source, re.MULTILINE)
    rest = re.sub(r"^input .*\n", "", source, flags=re.MULTILINE)
    optional = ["input flag: [1] = None\n"]
    *early, last = rest.splitlines()
    if re.match(r"v\d+ = ", last) and rest.count("output ") > 1:
        rest = "\n".join([*early, f"if flag is {random.choice(['None', 'not None'])}:", f"    {last}", ""])
    else:
        rest += "if flag is None:\n    pass\n"
    for line in inputs[1:]:
        fewer = [other for other in inputs if other != line]
        if not set(codes("".join([*fewer, *optional, f"{line[:-1]} = None\n", rest]))) - {"W_AXIS"}:
            inputs, optional = fewer, [*optional, f"{line[:-1]} = None\n"]
    return "".join([*inputs, *optional, rest])


WITH_OPTIONAL_PORTS = [op for op in OPERATORS if any(port.optional for port in op.declared.inputs)]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(PROGRAMS // 8))
def test_each_variant_of_any_program_runs_as_printed(seed):
    random = Random(seed)
    plain = write_program(random, WITH_OPTIONAL_PORTS[seed % len(WITH_OPTIONAL_PORTS)])
    source = with_optional_inputs(plain, random)
    network = netdsl.loads(source)
    verify(network.graph)
    model = network.build().eval()
    assert network.parameter_count == sum(weight.numel() for weight in model.parameters())
    for given in subsets(network.optional[:3]):
        variant = network.variant(given)
        sizes = sample_sizes(variant.graph.free, variant.graph.requirements, 2)
        inputs = dict(zip(variant.inputs, example_inputs(variant, sizes), strict=True))
        try:
            results, expected = model(**inputs), variant.build().eval()
        except (IndexError, RuntimeError) as error:
            assert properties.is_refusal_of_the_data(error), source
            continue
        assert not expected.load_state_dict(model.state_dict(), strict=False).missing_keys
        shapes = [
            tuple(evaluate(size, sizes) for size in out.shape) for out in variant.graph.outputs.values()
        ]
        assert [out.shape for out in tree_leaves(results)] == shapes, source
        if not properties.is_noisy(source):
            torch.testing.assert_close(results, expected(**inputs), equal_nan=True, rtol=1e-3, atol=1e-3)
