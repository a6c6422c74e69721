"""Finds the value of a param that gives a parameter count."""

from collections.abc import Callable
from math import ceil, floor, isfinite
from typing import Any, NamedTuple, Unpack

from netdsl import limits
from netdsl.api import LoadOptions
from netdsl.diagnostics.diagnostic import Diagnostic
from netdsl.diagnostics.error import CheckError
from netdsl.diagnostics.render import Styled, plain
from netdsl.diagnostics.wording import nearest
from netdsl.network import Network
from netdsl.tools.sizing.quantities import percent_text, read_count
from netdsl.tools.sizing.searching import Search, TooLarge
from netdsl.tools.sizing.variants import Model, Template, first_error, network_of, template_of
from netdsl.tools.usage import UsageError

_FLOAT_STEP = 0.01
#: Rounds away the error of multiplying and dividing floats.
_DECIMALS = 9


class Fit(NamedTuple):
    """Printing it gives the report of `netdsl fit`."""

    param: str
    value: int | float
    #: The program with that value.
    network: Network
    target: int
    #: False if every valid value gives too many parameters, or every one too few.
    reachable: bool

    @property
    def parameters(self) -> int:
        return self.network.parameter_count

    @property
    def difference(self) -> int:
        """The parameters beyond the target; negative if there are fewer."""
        return self.parameters - self.target

    def to_json(self) -> dict[str, Any]:
        keys = ("param", "value", "parameters", "target", "difference", "reachable")
        return {"file": self.network.graph.source.name} | {key: getattr(self, key) for key in keys}

    def styled(self) -> Styled:
        pieces: Styled = []
        if not self.reachable:
            side = "more" if self.difference > 0 else "fewer"
            problem = f"The target is unreachable: every valid `{self.param}` gives {side} parameters."
            pieces.append((f"{problem} The nearest is:\n", "yellow"))
        pieces.append((f"{self.param} = {self.value}", "bold green"))
        off = f"{self.difference:+,}{percent_text(self.difference, self.target)}" if self.difference else "0"
        facts = {"Parameters": f"{self.parameters:,}", "Target": f"{self.target:,}", "Difference": off}
        for label, text in facts.items():
            pieces += [(f"\n{label}: ", "bold"), (text, "")]
        return pieces

    def __repr__(self) -> str:
        return plain(self.styled())


def fit(
    model: Model,
    vary: str,
    *,
    parameters: int | str | None = None,
    match: Model | None = None,
    multiple: float | None = None,
    within: tuple[float, float] | None = None,
    **options: Unpack[LoadOptions],
) -> Fit:
    """The valid value of the param `vary` that comes nearest to `parameters`, or to the count of `match`.

    `parameters` may be text such as `"124M"`. The value is a multiple of `multiple` (1, or 0.01 for a float)
    and lies `within` two inclusive bounds. The other keywords are those of `load`, for `model` alone.
    """
    if match is not None and parameters is None:
        target = network_of(match).parameter_count
    elif match is None and parameters is not None:
        target = read_count(str(parameters))
    else:
        raise UsageError("give either `parameters` or `match`")
    return fit_template(template_of(model, **options), vary, target, multiple, within)


def fit_template(
    template: Template, vary: str, target: int, multiple: float | None, within: tuple[float, float] | None
) -> Fit:
    start = _start(template, vary)
    step = (_FLOAT_STEP if isinstance(start, float) else 1) if multiple is None else multiple
    if not _is_number(step) or not 10**-_DECIMALS <= step <= limits.SIZE:
        raise template.refusal(f"the multiple must be a positive number up to {limits.SIZE:,}, not {step!r}")
    low, high = within or (step, limits.SIZE)
    if not (_is_number(low) and _is_number(high) and 0 <= low <= limits.SIZE and high <= limits.SIZE):
        raise template.refusal(f"the range of `{vary}` needs two numbers from 0 to {limits.SIZE:,}")
    first, last = ceil(round(low / step, _DECIMALS)), floor(round(high / step, _DECIMALS))
    if first > last:
        raise template.refusal(f"the range of `{vary}` is empty: no multiple of {step} is in {low}..{high}")

    def value_at(index: int) -> float:
        return round(index * step, _DECIMALS)

    errors: list[Diagnostic] = []
    search = Search(_counter(template, vary, value_at, errors), target, first, last)
    if (best := search.nearest(round(start / step))) is None:
        note = f"no value of `{vary}` that was tried passes the check; this is the first one's error"
        raise _noted(errors[0], note)
    counts = search.counts.values()
    if len(counts) > 1 and min(counts) == max(counts) != target and not within:
        raise template.refusal(f"`{vary}` does not change the parameter count, which is {min(counts):,}")
    reachable = min(counts) <= target <= max(counts)
    if not reachable and errors and errors[-1].code == "E_LIMIT":
        found = f"{vary} = {value_at(best)}, with {search.counts[best]:,} parameters"
        raise _noted(errors[-1], f"the search met this limit before the target; the nearest tried is {found}")
    network = template.setting({vary: value_at(best)}).network()
    return Fit(vary, value_at(best), network, target, reachable)


def _noted(error: Diagnostic, note: str) -> CheckError:
    return CheckError([error._replace(notes=(*error.notes, note))])


def _is_number(value: object) -> bool:
    return type(value) is int or (type(value) is float and isfinite(value))


def _start(template: Template, vary: str) -> float:
    """The value that the param has now."""
    if vary not in template.params:
        match = nearest(str(vary), template.params)
        raise template.refusal(
            f"there is no param `{vary}` to vary" + (f"; did you mean `{match}`?" if match else "")
        )
    analysis = template.attempt()
    others = [node.span for name, node in template.params.items() if name != vary]
    # Another param was set to the wrong type, so searching is no use.
    if any(found.span in others for found in analysis.diagnostics):
        raise CheckError(analysis.diagnostics)
    value: Any = analysis.graph.params.get(vary)
    if isinstance(value, bool | str | tuple | list | dict):
        raise template.refusal(f"`{vary}` is not a number, so it cannot be fitted; sweep it instead")
    return min(value, limits.SIZE) if _is_number(value) else 1


def _counter(
    template: Template, vary: str, value_at: Callable[[int], float], errors: list[Diagnostic]
) -> Callable[[int], int | None]:
    def measure(index: int) -> int | None:
        analysis = template.setting({vary: value_at(index)}).attempt()
        if analysis.ok:
            return analysis.graph.parameter_count
        error = first_error(analysis.diagnostics)
        errors.append(error)
        if error.code == "E_LIMIT":
            raise TooLarge
        return None

    return measure
