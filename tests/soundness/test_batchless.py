"""The promise, on random programs that fold, cross and drop the batch. PROGRAMS makes it a long run."""

import os
import random

import pytest
import torch

from tests.soundness import properties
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
)


class BatchlessWriter(Writer):
    def piece(self):
        if not self.tensors or (len(self.lines) > 1 and self.random.random() < 0.6):
            return super().piece()
        old, other = (self.random.choice(list(self.tensors)) for _ in range(2))
        return [f"{self.name('v')} = " + self.random.choice(FORMS).format(old, other, f"{old}.shape[-1]")]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(int(os.environ.get("PROGRAMS", "400")) // 10))
def test_a_passing_program_keeps_the_promise(seed):
    chance = random.Random(seed)
    writer = BatchlessWriter(chance, chance.choice([op for op in OPERATORS if op.declared.inputs]))
    while len(writer.lines) < 6:
        writer.grow()
    source = writer.text(writer.lines)
    torch.manual_seed(0)
    with properties.unless_the_data_is_refused():
        properties.runs_as_printed(source)
        properties.optimizes_to_the_same_values(source)
    properties.refuses_other_sizes(source)
