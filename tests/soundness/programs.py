"""Random programs over the whole registry. It knows operators only by their declarations."""

import re

from hypothesis import strategies as st

import netdsl
from netdsl.builder.quoting import literal
from netdsl.diagnostics.source import Source
from netdsl.evaluator.check import check
from netdsl.evaluator.options import Options
from netdsl.ir.nodes import OpCall
from netdsl.ir.walking import calls_in
from netdsl.operators import INFERRED, REQUIRED, Choice, Flag, Float, Spatial
from netdsl.operators.arguments import IntKind
from netdsl.operators.registry import Registry
from netdsl.shapes.dims import evaluate, product
from netdsl.shapes.sampling import sample_sizes

OPTIONS = Options(Registry())
OPERATORS = [op for op in OPTIONS.registry.operators() if type(op).__module__.startswith("netdsl.ops.")]
SIZES = (1, 2, 2, 3, 4, 4, 5, 6, 8, 8, 12, 16)
SLICES = (
    ":, 0",
    ":, -1",
    ":, 1:",
    ":, :-1",
    "..., :2",
    "..., ::2",
    ":, None",
    "..., 1:4:2",
    ":, :, -3:",
    "..., None",
    ":, ::-1",
    "..., -2::-2",
    "..., [1, 0, -1]",
)
#: Of the tensors `{0}` and `{1}`. Steps are far from the values that are common, such as 0.
NOTATIONS = (
    "cast({0} > 0.37)",
    "where(({0} <= {1} + 0.37) | ~({1} != 7), {0}, -1)",
    "where({0} >= {0}.shape[-1], 0.5, {1})",
    "{0} ** 2",
    "0.5 ** tanh({0})",
    "({0} + 0.37) // 2 + ({1} + 0.37) % 2",
    "{0}[arange(B), argmax({0} * 0, 1)]",
    "{0}[..., arange({0}.shape[-1]) // 2]",
)
ASSERTIONS = ("{} % 2 != 0", "{} != 3", "not {} < 3", "{} % 4 in (0, 1)", "{0} * B % 2 == 0", "{} >= 2")
SYMBOLIC_SLICES = ("1 - {}:", ":{} + 1", "-({} // 2):", "{} - 1", "-{} - 2:")


def example_calls(operator):
    """The declared inputs of each example, with the call of the operator in it."""
    for example in operator.examples:
        for step in calls_in(netdsl.loads(example).graph.root.body):
            if isinstance(step, OpCall) and step.operation.operator is operator:
                yield step


class Writer:
    """Grows a program a piece at a time, keeping each piece that checks."""

    def __init__(self, random, focus):
        self.random, self.focus = random, focus
        self.inputs, self.lines, self.serial = [], [], 0
        self.tensors = {}

    def name(self, prefix):
        self.serial += 1
        return f"{prefix}{self.serial}"

    def new_input(self, shape, dtype):
        name = self.name("in")
        dtype = "" if dtype.startswith("float") else dtype
        self.inputs.append(f"input {name}: {dtype}[{', '.join(map(str, shape))}]")
        return name

    def random_shape(self):
        frees = iter("THWD")
        rest = [self.random.choice(SIZES[1:]) for _ in range(self.random.choice((1, 2, 2, 3, 3, 4)))]
        return ["B", *(next(frees) if self.random.random() < 0.35 else size for size in rest)]

    def value(self, argument, shape):
        pick, chance = self.random.choice, self.random.random()
        if argument.sample and chance < 0.3:
            return literal(pick(argument.sample))
        if isinstance(argument, Flag):
            return pick(("True", "False"))
        if isinstance(argument, Choice) or (getattr(argument, "words", ()) and chance > 0.75):
            return literal(pick(argument.words))
        if isinstance(argument, Float):
            return str(pick([v for v in (-1.0, 0.0, 0.1, 0.5, 1.0, 2.0, 100.0) if argument.accepts(v)]))
        if not isinstance(argument, IntKind):
            return None
        pool = [
            v for v in (-2, -1, -1, 0, 0, 1, 1, 2, 3, 3, *SIZES) if argument.low <= v <= argument.high
        ] or [argument.low]
        pool += [str(size) for size in shape[1:] if argument.runtime or isinstance(size, int)]
        if argument.variadic or (isinstance(argument, Spatial) and chance > 0.6):
            return f"({', '.join(str(pick(pool)) for _ in range(pick((1, 2, 2, 3))))},)"
        return str(pick(pool))

    def call(self, first, shape, operator=None, fresh=False):
        """A call on `first`. Half its arguments come from an example, so that more calls pass."""
        random = self.random
        operator = operator or random.choice(OPERATORS)
        model = random.choice(EXAMPLES[operator])
        ports = list(zip(model.operation.ports, model.inputs, strict=True))
        renamed = {} if fresh or not ports else dict(zip(ports[0][1].shape, shape, strict=False))
        words = []
        for index, (port, tensor) in enumerate(ports):
            text = first
            if index or fresh:
                like = [renamed.get(size, size) for size in tensor.shape]
                reuse = self.tensors and not fresh and random.random() < 0.4
                text = (
                    random.choice([first, *self.tensors])
                    if reuse
                    else self.new_input(like, tensor.type.dtype)
                )
            words.append(text if "[" in port or not index else f"{port}={text}")
        copied = {keyword.key.name: keyword.value for keyword in model.site.node.keywords}
        for name, place in model.operation.given.items():
            if isinstance(place, int):
                nodes = (
                    model.site.node.arguments[place:]
                    if operator.by_name[name].variadic
                    else [model.site.node.arguments[place]]
                )
                copied[name] = nodes[0] if len(nodes) == 1 else nodes
        texts = {
            name: f"({', '.join(n.span.text for n in node)})"
            if isinstance(node, tuple) and not hasattr(node, "span")
            else node.span.text
            for name, node in copied.items()
            if name not in model.operation.ports
        }
        for name, argument in operator.by_name.items():
            is_needed = argument.default in (REQUIRED, INFERRED)
            if random.random() < (0.5 if is_needed else min(0.4, 2.5 / len(operator.by_name))):
                texts[name] = self.value(argument, shape) or texts.get(name)
            elif argument.default is INFERRED and random.random() < 0.2:
                texts.pop(name, None)
        words += [f"{name}={text}" for name, text in texts.items() if text]
        return f"{operator.name}({', '.join(words)})", len(model.outputs)

    def assignment(self, target, first, shape, **options):
        call, results = self.call(first, shape, **options)
        return f"{target} = {call}" + (f"[{self.random.randrange(results)}]" if results > 1 else "")

    def piece(self):
        random, new = self.random, self.name("v")
        if not self.tensors:
            if self.focus and random.random() < 0.5:
                return [self.assignment(new, None, (), operator=self.focus, fresh=True)]
            shape = self.random_shape()
            return [self.assignment(new, self.new_input(shape, "float32"), shape, operator=self.focus)]
        names = list(self.tensors)
        old, other = names[-1] if random.random() < 0.7 else random.choice(names), random.choice(names)
        shape, kind = self.tensors[old], random.random()
        if kind < 0.30:
            return [self.assignment(new, old, shape)]
        if kind < 0.45:
            return random.choice((self.named, self.asserted, self.pooled, self.aliased))(new, old, shape)
        if kind < 0.55:
            return [self.assignment(new, old, shape), f"{new} = {other} {random.choice('+-*')} {new}"]
        if kind < 0.58:
            return [f"{new} = {random.choice(NOTATIONS).format(old, other)}"]
        if kind < 0.64:
            number = random.choice(("2", "0.5", "-3", f"{old}.shape[-1]", other))
            return [
                f"{new} = "
                + random.choice(("{} {} {}", "{2} {1} {0}", "-{} {} {}")).format(
                    old, random.choice("+-*/@"), number
                )
            ]
        if kind < 0.70:
            return [f"{new} = {old}[{random.choice(SLICES)}]"]
        body = [f"    {self.assignment('h', 'h', shape)}" for _ in range(random.choice((1, 1, 2)))]
        if kind < 0.80:
            return [f"h = {old}", f"for _ in range({random.choice((2, 3))}):", *body, f"{new} = h"]
        block = self.name("block")
        lines = [f"def {block}(h):", *body, "    return h"]
        if kind > 0.9:
            lines.append(f"{block}_shared = shared({block})")
            block += "_shared"
        return [
            *lines,
            f"{new} = {block}({old})",
            f"{self.name('v')} = {block}({random.choice((new, other))})",
        ]

    def named(self, new, old, shape):
        call, results = self.call(old, shape)
        settings = f'name="{self.name("layer")}", trainable={self.random.choice((True, False))}'
        return [f"{new} = {call[:-1]}, {settings})" + ("[0]" if results > 1 else "")]

    def asserted(self, new, old, shape):
        size = f"{old}.shape[1]"
        claim, cut = self.random.choice(ASSERTIONS), self.random.choice(SYMBOLIC_SLICES)
        return [f"assert {claim.format(size)}", f"{new} = {old}[:, {cut.format(size)}]"]

    def pooled(self, new, old, shape):
        """A list of shared blocks, iterated and indexed in one loop."""
        block, pool = self.name("block"), self.name("pool")
        return [
            f"def {block}(h):",
            f"    {self.assignment('h', 'h', shape)}",
            "    return h",
            f"{pool} = []",
            "for _ in range(3):",
            f"    {pool}.append(shared({block}))",
            f"h = {old}",
            f"for f in {self.random.choice((pool, f'reversed({pool})', f'[shared({block}), *{pool}]'))}:",
            f"    h = f(h) + {pool}[{self.random.randrange(3)}](h)",
            f"{new} = h",
        ]

    def aliased(self, new, old, shape):
        block = self.name("block")
        return [
            f"def {block}(h, kept):",
            f"    {self.assignment('h', 'h', shape)}",
            "    kept += [h]",
            "    return kept",
            "skips = []",
            f"{block}({old}, skips).append({old})",
            f"{new} = concat(skips)",
        ]

    def text(self, lines):
        body = "\n".join(lines)
        names = re.findall(r"^(v\d+) =", body, re.MULTILINE)
        # A tensor whose shape alone is read would be dead, so all but the plainly consumed are outputs.
        outputs = [f"output {name}" for name in dict.fromkeys(names) if not re.search(rf"\({name}[,)]", body)]
        inputs = [line for line in self.inputs if re.search(rf"\b{line.split()[1][:-1]}\b", body)]
        return "\n".join([*inputs, *outputs, body, ""])

    def grow(self):
        for _ in range(40):
            lines = self.lines + self.piece()
            analysis = check(Source(self.text(lines)), OPTIONS, advise=False)
            broken = [found for found in analysis.diagnostics if found.code in ("E_OPERATOR", "E_IMPORT")]
            assert not broken, f"{broken[0].message}\n{self.text(lines)}"
            if analysis.ok and is_small(analysis.graph):
                self.lines = lines
                self.tensors |= {name: tensor.shape for name, tensor in analysis.graph.outputs.items()}
                return
        self.focus = None


def is_small(graph):
    sizes = sample_sizes(graph.free, graph.requirements, 6)
    tensors = [tensor for step in calls_in(graph.root.body) for tensor in step.outputs]
    return (
        sizes
        and graph.parameter_count < 200_000
        and all(evaluate(product(t.shape), sizes) < 100_000 for t in tensors)
    )


def write_program(random, focus=None):
    """A program that passes its check. It starts with `focus`, or with some operator."""
    writer = Writer(random, focus or random.choice(OPERATORS))
    pieces = random.randint(1, 5)
    while pieces > 0 or not writer.lines:
        writer.grow()
        pieces -= 1
    return writer.text(writer.lines)


EXAMPLES = {operator: list(example_calls(operator)) for operator in OPERATORS}
programs = st.builds(write_program, st.randoms(use_true_random=True))
