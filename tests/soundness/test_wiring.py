"""Generated `forward`s against Python itself: with every input named, a program is also valid Python."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import netdsl
from netdsl.ir.walking import layers_in

NAMES = ("a", "b", "c", "h")
POOLED = ("pool[0]({})", "pool[i % 3]({})", "pool[-1 - i % 2]({})", "pair[i % 2]({})", 'named["v"]({})')
SHARED_LAYERS = [
    "tower = shared(linear, 3)",
    "pair = (shared(linear, 3), shared(linear, 3))",
    'named = {"u": shared(linear, 3), "v": shared(linear, 3)}',
    "pool = []",
    "for _ in range(3):",
    '    pool.append(shared(linear, 3, name="fc"))',
]


def expression(random, names, blocks, depth=0):
    def inner():
        return expression(random, names, blocks, depth + 1)

    kind = random.random()
    if depth > 2 or kind < 0.15 + 0.25 * depth:
        return random.choice(names)
    if kind < 0.6 and blocks and random.random() < 0.4:
        return f"{random.choice(blocks)}({inner()}, {inner()}, {random.choice(('1', '2', 'i'))})"
    forms = (
        "linear({}, 3)",
        "tanh({})",
        "({} + {})",
        "({} - {})",
        "tanh({} * {})",
        "-{}",
        "(2 - {})",
        "({} / (i + 2))",
    )
    return random.choice((*forms, "tower({})", *POOLED)).format(inner(), inner())


def statements(random, blocks, depth=0):
    lines = []
    for _ in range(random.randint(1, 3)):
        kind, (first, second) = random.random(), random.sample(NAMES, 2)
        if kind < 0.3 and depth < 2:
            lines += [
                f"for i in range({random.randint(1, 4)}):",
                *indented(statements(random, blocks, depth + 1)),
            ]
        elif kind > 0.8:
            layers = random.choice(("pool", "pool", "reversed(pool)", "pool[1:]", "pair", "named.values()"))
            other = random.choice(("layer", "pool[0]", "pool[1]", "pool[-1]"))
            lines += [f"for layer in {layers}:", f"    {first} = layer({first}) + {other}({second})"]
        elif kind < 0.38 and depth:
            lines += [
                f"if {random.choice(('i % 2', 'i == 0', 'i > 1'))}:",
                *indented(statements(random, blocks, 2)),
            ]
        elif kind < 0.5:
            lines.append(f"{first}, {second} = {second}, {expression(random, NAMES, blocks)} + {first}")
        elif kind < 0.56:
            form = random.choice(("kept.append({})", "alias += [{}]", "alias += ({},)"))
            lines.append(form.format(expression(random, NAMES, blocks)))
        else:
            lines.append(
                f"{first} = {random.choice(('tanh({})', 'linear({}, 3)')).format(first)}"
                f" + {expression(random, NAMES, blocks)}"
            )
    return lines


def indented(lines):
    return [f"    {line}" for line in lines]


def write_program(random):
    lines, blocks = ["alias = kept = []", "i = 1", *SHARED_LAYERS, "a, b, c, h = x, y, tanh(x), x"], []
    if random.random() < 0.5:
        lines += ["def same(x, items):", "    return tanh(x), items", "h, alias = same(h, kept)", "a = a + h"]
    for name in ("first", "second")[: random.randint(0, 2)]:
        body = ["c, h = x, a", *statements(random, blocks, 1), "return a + b + c - h"]
        lines += [f"def {name}(a, b, i, alias=kept):", *indented(body)]
        blocks.append(name)
    lines += statements(random, blocks) + statements(random, blocks)
    return "\n".join([*lines, "out = a + b * c - h", "for item in kept:", "    out = out + item"])


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(st.randoms(use_true_random=True).map(write_program))
def test_forward_computes_what_python_would(source):
    network = netdsl.loads(source, input_shape={"x": ("B", 3), "y": ("B", 3)}, dtype="float64")
    model = network.build()
    linears = (model.get_submodule(path) for path, layer in layers_in(network.graph.root) if layer.weights)
    instances = []

    def linear(x, width=3):
        return next(linears)(x)

    def shared(operator, width, name=None):
        """Takes the next module on its first call, and keeps to it."""
        own = []

        def layer(x):
            module = next(linears)
            if not own:
                assert module not in instances
                own.append(module)
                instances.append(module)
            return own[0](x)

        return layer

    x, y = torch.randn(2, 2, 3, dtype=torch.float64)
    variables = {"x": x, "y": y, "tanh": torch.tanh, "linear": linear, "shared": shared}
    exec(source, variables)
    torch.testing.assert_close(model(x, y), variables["out"], equal_nan=True)
