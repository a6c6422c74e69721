"""The algebra and the requirement finder, against Python's own integers."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from netdsl.shapes.dims import evaluate, show, symbol
from netdsl.shapes.domain import Domain
from netdsl.shapes.facts import Facts
from netdsl.shapes.solver import Solver

SEEDED = settings(max_examples=300, deadline=None, derandomize=True, database=None)


def formulas(names, products):
    def grow(inner):
        forms = [
            st.builds("({} {} {})".format, inner, st.sampled_from("+-*" if products else "+-"), inner),
            st.builds("({} {} {})".format, inner, st.sampled_from(["//", "//", "%", "*"]), st.integers(1, 6)),
        ]
        return st.one_of(forms)

    return st.recursive(
        st.sampled_from(names) | st.sampled_from(names) | st.integers(-3, 9).map("({})".format),
        grow,
        max_leaves=6,
    )


def symbolic(text):
    return eval(text, {name: symbol(name) for name in "HW"})


@SEEDED
@given(formulas("HW", products=True), st.integers(1, 99), st.integers(1, 99))
def test_the_canonical_form_and_its_text_keep_the_value(text, height, width):
    sizes, dim = {"H": height, "W": width}, symbolic(text)
    assert evaluate(dim, sizes) == eval(show(dim), {}, sizes) == eval(text, {}, sizes)


@SEEDED
@given(
    st.lists(
        st.tuples(
            formulas("H", products=False), st.sampled_from(["==", ">="]), formulas("H", products=False)
        ),
        max_size=3,
    ),
    formulas("H", products=True),
)
def test_requirements_hold_exactly_where_the_conditions_do(conditions, other):
    solver = Solver()
    kept = [c for c in conditions if not solver.require(symbolic(c[0]), c[1], symbolic(c[2]), None)]
    requirements = solver.requirements(["H"])
    if solver.conflicts or kept != conditions:
        return
    simplified = solver.facts.simplify(symbolic(other))
    for size in range(1, 120):
        holds = all(eval(" ".join(condition), {"H": size}) for condition in kept)
        assert all(eval(str(requirement), {"H": size}) for requirement in requirements) == holds
        assert not holds or evaluate(simplified, {"H": size}) == eval(other, {"H": size})


@SEEDED
@given(
    st.lists(
        st.tuples(
            formulas("HW", products=True), st.sampled_from(["==", ">="]), formulas("HW", products=True)
        ),
        max_size=2,
    )
)
def test_requirements_on_two_dimensions_are_enough(conditions):
    solver = Solver()
    kept = [c for c in conditions if not solver.require(symbolic(c[0]), c[1], symbolic(c[2]), None)]
    requirements = solver.requirements(["H", "W"])
    for sizes in ({"H": h, "W": w} for h in range(1, 14) for w in range(1, 14) if not solver.conflicts):
        if all(requirement.holds(sizes) for requirement in requirements):
            assert all(eval(" ".join(condition), {}, sizes) for condition in kept)


def test_stacked_strides_collapse():
    size = symbol("H")
    for _ in range(5):
        size = (size + 2 - 3) // 2 + 1
    assert str(size) == "(H + 31) // 32"


@SEEDED
@given(formulas("HW", products=True), st.integers(1, 9), st.none() | st.integers(9, 40))
def test_bounds_hold_for_every_size(text, low, high):
    facts = Facts()
    facts.domains["H"] = Domain(low, high)
    least, most = facts.bounds(symbolic(text))
    for height in range(low, (high or 40) + 1):
        for width in (1, 2, 3, 7, 30):
            assert least <= eval(text, {"H": height, "W": width}) <= most


@pytest.mark.parametrize("side", ["{0} // 4 - {0} // 8", "({0} + 24 - 4 * ({0} // 8)) // 28"])
def test_a_product_of_sizes_with_floors_is_known_to_be_positive(side):
    facts = Facts()
    facts.domains.update(H=Domain(4), W=Domain(4))
    assert facts.bounds(symbol("B") * symbolic(side.format("H")) * symbolic(side.format("W")))[0] == 1
