"""Random programs that also fold and drop the batch, index by constants, and compute their layers' names."""

from tests.soundness.programs import OPERATORS, Writer

#: Of the tensors `{0}` and `{1}`, and `{2}`, the last size of the first.
FORMS = (
    "mean({0}, 0)",
    "amax({0}, 0, keepdim=True)",
    "sum({0})",
    "{0} - mean({1}, 0)",
    "{0} * weight({2})",
    "weight({2}, 3)",
    "{0} + cast(arange({2}))",
    "cast(arange(1, {2} + 1))[:, None]",
    "{0}[..., :1] * tensor([0.5, -1, 2])",
    "{0} + buffer(cast(arange({2})) / 2)",
    "{0} @ weight({2}, 3)",
    "{0} @ mean({1}, 0)",
    "linear({0}, tanh(weight(5, {2})), weight(5))",
    "conv({0}, weight(2, {0}.shape[1], 2, 1), padding=1)",
    'rearrange({0}, "b n ... -> (b n) ...")',
    'rearrange({0}, "b n ... -> n b ...")',
    'repeat({0}, "b ... -> (b n) ...", n=2)',
    'repeat({0}, "... -> b ...", b=B)',
    'einsum({0}, {1}, "i ..., j ... -> i j")',
    "attention(feature_axis({0}, -1), 1, score_bias=weight({0}.shape[-2]))",
    "expand(mean({0}, 0), B, *{0}.shape[1:])",
    "{0} * full({2}, 0.5) + ones(*{0}.shape)",
    "{0}[..., argmax(sum({0}, dim=tuple(range({0}.ndim - 1))) * 0, 0)]",
    "{0}[..., [at % 2 == 0 for at in range({2})]]",
    'cast({0} > 0.37, "int64") @ cast({1} > 0.37, "int64")',
    "{0} * pi + log(sum(size for size in (1, 2, 3))) * dict(a=2).get(str(1), 0.5)",
)
#: Constants with a small int `{n}`, and ways to make one constant `{0}` from another.
CONSTANTS = (
    "arange({n})",
    "arange(-1, {n})",
    "tensor([{n}, 0])",
    "buffer([1, {n}])",
    "full(2, {n})",
    "arange({size})",
)
RESHAPINGS = (
    "repeat({0}, 2)",
    "buffer({0})",
    "flip({0}, 0)",
    "roll({0}, 1, 0)",
    "concat({0}, arange(2), axis=0)",
    'rearrange({0}[None], "a b -> (b a)")',
    "pad({0}, 0, 1, value=3)",
    "abs(-{0})",
    "(2 * {0} + 1)",
    "({0} // 2)",
    "flatten({0}[:, None] + arange(2))",
    'cast({0}, "int32")',
)
#: Of the tensor `{0}` and the constant `{1}`.
INDEXINGS = (
    "{0}[..., {1}]",
    "{0}[:, {1}]",
    "{0}[{1}]",
    "embedding({1}, 4, 3)",
    "one_hot({1}, 5)",
    "gather({0}, -1, expand({1}, *{0}.shape[:-1], -1))",
    "index_add({0}, -1, {1}, {0}[..., {1} * 0])",
    "cross_entropy(expand({0}[:, None], B, {1}.shape[0], -1), expand({1}, B, -1))",
)
NAMES = ('f"{0}_{{i}}"', 'f"{0}.{{i}}.layer"', '"{0}." + str(2 * i)', 'f"{0}{{i:02d}}"', '"{0}.inner"')


class WholeLanguageWriter(Writer):
    def piece(self):
        if not self.tensors or self.random.random() < 0.45:
            return super().piece()
        old, other = (self.random.choice(list(self.tensors)) for _ in range(2))
        kinds = (self.form, self.form, self.form, self.indexed, self.comprehended, self.numbered, self.idle)
        return self.random.choice(kinds)(self.name("v"), old, other)

    def form(self, new, old, other):
        return [f"{new} = " + self.random.choice(FORMS).format(old, other, f"{old}.shape[-1]")]

    def indexed(self, new, old, other):
        pick = self.random.choice
        index = pick(CONSTANTS).format(n=self.random.randint(1, 6), size=f"{other}.shape[-1]")
        for _ in range(self.random.randrange(3)):
            index = pick(RESHAPINGS).format(index)
        return [f"at = {index}", f"{new} = " + pick(INDEXINGS).format(old, "at")]

    def layer(self, first, shape, name=None):
        call, results = self.call(first, shape)
        return (f"{call[:-1]}, name={name})" if name else call) + ("[0]" if results > 1 else "")

    def run_name(self):
        return self.random.choice(NAMES).format(self.name("layer"))

    def comprehended(self, new, old, other):
        pick = self.random.choice
        layer = self.layer(old, self.tensors[old], pick((None, self.run_name())))
        loop = pick(("range(2)", "range(5) if i % 2 == 0", "list({1: 0, 4: 0}) for _ in range(1)"))
        join = pick(("concat([{}])", "stack(*[{}], axis=-1)", "concat(list({}), axis=-1)"))
        return [f"{new} = " + join.format(f"{layer} for i in {loop}")]

    def numbered(self, new, old, other):
        layer = self.layer("h", self.tensors[old], self.run_name())
        steps = self.random.choice(("range(3)", "(4, 1)", "range(1, 6, 2)"))
        return [f"h = {old}", f"for i in {steps}:", f"    h = {layer}", f"{new} = h"]

    def idle(self, new, old, other):
        return [f"unused({self.layer(old, self.tensors[old])})"]


def write_program(random):
    writer = WholeLanguageWriter(random, random.choice([op for op in OPERATORS if op.declared.inputs]))
    for _ in range(random.randint(2, 6)):
        writer.grow()
    while not writer.lines:
        writer.grow()
    return writer.text(writer.lines)
