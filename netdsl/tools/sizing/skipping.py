"""Says what `optimize=True` skips, and which layers prevent it."""

from itertools import groupby

from netdsl.analysis.live_positions import Labelled, Masked, Placed, Positions, Seen, Term, obstacles
from netdsl.analysis.packing import Plan, has_products
from netdsl.diagnostics.wording import listing
from netdsl.ir.nodes import Value

_MOST_NOTES = 6


def skipping_notes(plan: Plan) -> list[str]:
    found, notes = plan.found, []
    costly = [at for at, step in enumerate(found.steps) if has_products(step.operation)]
    skipping = {*plan.packed, *(chain[0] for chain in plan.heads.values())}
    for live, group in groupby(costly, lambda at: found.needed[at] if at in skipping else None):
        first, *rest = [found.steps[at].path for at in group]
        if live:
            layers = f"The layers from `{first}` to `{rest[-1]}` run" if rest else f"`{first}` runs"
            notes.append(f"{layers} only at {_describe(live)}.")
    # Nothing is lost to a layer that comes before all the products on the sequence.
    start = next((at for at in costly if found.reads[at]), len(found.steps))
    blamed = [found.steps[at] for at in obstacles(found) if at > start]
    if len(notes) > _MOST_NOTES:
        notes[_MOST_NOTES:] = ["Later layers skip positions too."]
    for chain in plan.heads.values():
        notes.append(f"`{found.steps[chain[0]].path}` and its loss hold the logits of one chunk at a time.")
    for step in blamed[:_MOST_NOTES]:
        name = step.operation.operator.name
        notes.append(f"`{step.path}` ({name}) may read any position, so none is skipped before it.")
    return notes or ["No position is skipped: each can reach an output."]


def _describe(live: Positions) -> str:
    terms = sorted(live.terms, key=lambda term: (isinstance(term, Seen), _term(term)))
    return listing(list(dict.fromkeys(_term(term) for term in terms)))


def _term(term: Term) -> str:
    if isinstance(term, Labelled):
        return "the positions with a label"
    if isinstance(term, Masked):
        return f"the positions that {_name(term.mask)} keeps"
    if isinstance(term, Placed):
        if term.within:
            return _describe(term.within)
        if (term.start or 0) + 1 == (term.stop or 0):
            return f"`[:, {term.start or 0}]`"
        bounds = ["" if end is None else str(end) for end in (term.start, term.stop, term.step)]
        return f"`[:, {':'.join(bounds).removesuffix(':')}]`"
    keys = "the earlier positions" if term.causal else "the other positions of their rows"
    return f"{keys} that {_name(term.mask)} keeps" if term.mask else keys


def _name(mask: Value) -> str:
    return f"`{mask.name}`" if mask.name else "the mask"
