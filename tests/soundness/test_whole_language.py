"""The promise, on random programs over the whole language. PROGRAMS=200000 makes it a long run."""

import os
from random import Random

import pytest

from tests.soundness import properties
from tests.soundness.whole_language import write_program


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(int(os.environ.get("PROGRAMS", "400")) // 10))
def test_a_passing_program_keeps_the_promise(seed, tmp_path):
    properties.holds_alone_and_reused(write_program(Random(seed)), tmp_path)


def test_a_constant_index_that_the_check_missed_is_no_refusal_of_the_data():
    source = "input: [B, 2]\nx[:, cumsum({}, 0)]"
    with pytest.raises(AssertionError, match="a constant index"):
        properties.keeps_the_promise(source.format("arange(2000)"))
    properties.keeps_the_promise(source.format("argsort(sum(x, 0)) + 5"))


@pytest.mark.parametrize("shapes", [("[B, H // 2]", "[B, H]"), ("[B, 2 * H + 1]", "[B, H + S]")])
def test_a_network_whose_inputs_have_formulas_can_be_imported(shapes, tmp_path):
    source = "input a: {}\ninput b: {}\noutput y\ny = concat(a, b) * H".format(*shapes)
    properties.holds_alone_and_reused(source, tmp_path)
