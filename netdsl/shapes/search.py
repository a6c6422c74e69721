"""Settles widths that no single condition decides, by trying the values of those that are bounded."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from netdsl.shapes.dims import Dim, Poly, substitute
from netdsl.shapes.domain import Domain, Undecided, narrow
from netdsl.shapes.solver import Condition, Conflict, Solver, formula_of, is_met

MOST_CANDIDATES = 6
_MOST_TRIALS = 3_000
_MOST_UNKNOWNS = 50


class Group(NamedTuple):
    """Open widths that conditions join."""

    unknowns: list[str]
    conditions: list[Condition]


def group_of(solver: Solver, names: Iterable[str]) -> Group:
    unknowns = sorted(names)
    seen, conditions = set(unknowns), dict[Condition, None]()
    for name in unknowns:
        for condition in solver.waiting.get(name, ()):
            if not condition.settled and condition not in conditions:
                conditions[condition] = None
                for side in map(solver.resolve, (condition.left, condition.right)):
                    joined = sorted(getattr(side, "unknowns", frozenset()) - seen)
                    unknowns += joined
                    seen.update(joined)
    return Group(unknowns, list(conditions))


def settle(solver: Solver, group: Group) -> list[dict[str, int]]:
    """Binds the widths if they have one solution, and records a conflict if they have none.

    Returns some solutions if there are several and they can be listed.
    """
    if not solver.poisoned.isdisjoint(group.unknowns):
        solver.poisoned.update(group.unknowns)
        return []
    if not group.conditions or len(group.unknowns) > _MOST_UNKNOWNS:
        return []
    try:
        solutions = list(islice(_Search(solver, group).solutions({}), MOST_CANDIDATES + 1))
    except Undecided:
        return []
    last = group.conditions[-1]
    if not solutions:
        equations = [condition for condition in group.conditions if condition.relation == "=="]
        solver.conflicts.append(Conflict((equations or [last])[-1], "no widths meet all the conditions"))
        solver.poisoned.update(group.unknowns)
    elif len(solutions) == 1:
        for name, value in solutions[0].items():
            solver.bind(name, value, last)
        solver.wake()
    return solutions if len(solutions) > 1 else []


def decide(solver: Solver, dim: Dim) -> Dim:
    """Resolves a dimension as far as the conditions so far allow."""
    dim = solver.resolve(dim)
    if isinstance(dim, Poly) and dim.unknowns:
        settle(solver, group_of(solver, dim.unknowns))
    return solver.final(dim)


class _Search:
    def __init__(self, solver: Solver, group: Group) -> None:
        self.domains = {name: solver.facts.domains[name] for name in group.unknowns}
        self.conditions = [
            (solver.resolve(c.left), c.relation, solver.resolve(c.right)) for c in group.conditions
        ]
        self.trials = 0

    def solutions(self, chosen: dict[str, int]) -> Iterator[dict[str, int]]:
        self.trials += 1
        if self.trials > _MOST_TRIALS:
            raise Undecided
        domains = self._domains_given(chosen)
        if domains is None:
            return
        if not domains:
            yield chosen
            return
        bounded = {name: d.high - d.low for name, d in domains.items() if d.high is not None}
        if not bounded:
            raise Undecided
        name = min(bounded, key=bounded.__getitem__)
        for value in domains[name].members():
            yield from self.solutions(chosen | {name: value})

    def _domains_given(self, chosen: dict[str, int]) -> dict[str, Domain] | None:
        domains = {name: domain for name, domain in self.domains.items() if name not in chosen}
        for left, relation, right in self.conditions:
            formula = formula_of(substitute(left, chosen), relation, substitute(right, chosen))
            if formula is None:
                continue
            if isinstance(formula, int):
                if not is_met(formula, relation):
                    return None
            elif formula.symbols != formula.unknowns:
                raise Undecided
            elif len(formula.unknowns) == 1:
                (name,) = formula.unknowns
                with suppress(Undecided):
                    if (domain := narrow(domains[name], formula, relation != ">=")) is None:
                        return None
                    domains[name] = domain
        return domains
