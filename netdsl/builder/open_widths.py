"""Decides the widths that are still open when a program ends, or says which values each could take."""

from itertools import islice

from netdsl.builder.blame import Origin
from netdsl.builder.conflicts import report_conflicts
from netdsl.builder.state import State
from netdsl.diagnostics.diagnostic import Refusal
from netdsl.diagnostics.wording import listing
from netdsl.ir.advice import fix_for
from netdsl.operators.rules import Advice
from netdsl.shapes.dims import Poly, evaluate, is_open, symbol
from netdsl.shapes.domain import Domain
from netdsl.shapes.search import MOST_CANDIDATES, decide, group_of, settle


def settle_widths(state: State) -> None:
    solver = state.solver
    preferences, state.preferences = state.preferences, []
    for blame in preferences:
        if is_open(decide(solver, blame.left)):
            solver.require(blame.left, "==", blame.right, blame)
    names = list(islice(solver.origins, state.settled_unknowns, None))
    state.settled_unknowns += len(names)
    for name in names:
        dim = solver.resolve(solver.values[name] if name in solver.values else symbol(name))
        if not isinstance(dim, Poly) or not dim.unknowns or solver.is_poisoned(dim):
            continue
        group = group_of(solver, dim.unknowns)
        solutions = settle(solver, group)
        if is_open(solver.resolve(dim)) and not solver.is_poisoned(dim):
            origin: Origin = solver.origins[name]
            state.reporter.report(_ambiguous(state, origin, dim, solutions), origin.step.frame)
            solver.poisoned.update(group.unknowns)
    report_conflicts(state)


def _ambiguous(state: State, origin: Origin, dim: Poly, solutions: list[dict[str, int]]) -> Refusal:
    solver, step = state.solver, origin.step
    values: list[int] = []
    choices = "the widths around it leave it open"
    if solutions:
        values = sorted({evaluate(dim, solution) for solution in solutions if dim.symbols <= solution.keys()})
        choices = f"it could be {_alternatives(values, len(solutions) > MOST_CANDIDATES)}"
    elif len(dim.symbols) == 1:
        (root,) = dim.symbols
        domain = solver.facts.domains[root]
        members = list(islice(domain.members(), MOST_CANDIDATES + 1))
        values = sorted({evaluate(dim, {root: member}) for member in members})
        choices = f"it could be {_alternatives(values, len(members) > MOST_CANDIDATES)}"
        if dim == symbol(root) and len(members) > MOST_CANDIDATES:
            choices = f"it could be {_range(domain)}"
    elif dim.symbols == dim.unknowns and (bounds := solver.facts.bounds(dim))[1] < float("inf"):
        choices = f"it lies from {bounds[0]} to {bounds[1]}"
    name = step.operation.operator.name
    advice = Advice("state it, or declare an output shape that decides it")
    if origin.argument and values:
        # Where a range of sizes would do, a usual width makes a better example than the least.
        domain = solver.facts.domains[min(dim.symbols)]
        usual = [value for value in (64, 60) if dim.lone_symbol and not solutions and domain.has(value)]
        example = (usual or values)[0]
        text = f"state it, such as `{origin.argument}={example}`, or declare an output shape that decides it"
        advice = Advice(text, {origin.argument: example})
    message = f"nothing decides {origin.what} of this `{name}`: {choices}"
    return Refusal("E_AMBIGUOUS", message, step.span, fix_for(step, advice))


def _alternatives(values: list[int], more: bool) -> str:
    return listing([*values[:MOST_CANDIDATES], *(["others"] if more else [])], "or")


def _range(domain: Domain) -> str:
    ends = f"from {domain.low}" + (" up" if domain.high is None else f" to {domain.high}")
    if domain.modulus == 1:
        return f"any size {ends}"
    if domain.residues == {0}:
        return f"any multiple of {domain.modulus} {ends}"
    return _alternatives(list(islice(domain.members(), MOST_CANDIDATES)), more=True)
