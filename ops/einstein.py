"""Operators that name axes. Their notation is read while checking, and only plain torch is left to run."""

import re
from collections.abc import Sequence
from string import ascii_letters
from typing import Any, NoReturn

from netdsl.operators.arguments import KEYWORD_ONLY, REQUIRED, IntKind, Text
from netdsl.operators.axes import BATCH, example_axes
from netdsl.operators.declaration import Memory
from netdsl.operators.lowering import Lowering, Port, call, method
from netdsl.operators.record import Args
from netdsl.operators.rules import Rules
from netdsl.shapes.dims import Dim, Shape, product

from ._base import BuiltIn
from ._dtypes import require_one_dtype

#: The names that share one axis. An axis of size 1 has none.
Names = tuple[str, ...]

_NAME = r"[^\W\d]\w*+"
_ITEM = rf"{_NAME}|\.\.\.|1(?!\w)"
_SIDE = rf"(?:{_ITEM}|\((?:{_ITEM}|\s)*+\)|\s)*+"


class AxisSizes(IntKind[dict[str, Dim]]):
    """Every further keyword, as the size of the axis of that name."""

    type = "ints by keyword"
    collects_keywords = symbolic = runtime = True

    def accepts(self, value: Any) -> bool:
        # `solve` checks the sizes, so that its message can name the keyword.
        return isinstance(value, dict)


SIZES = AxisSizes("sizes", {}, "Sizes of named axes, each as a keyword of its own.")


def refuse_pattern(rules: Rules, problem: str) -> NoReturn:
    rules.refuse(problem, code="E_ARGUMENT", argument="equation")


def hidden_axes(rules: Rules, port: Port, named: int, ellipsis: bool) -> Names:
    """Checks that a tensor has the named axes, and makes up a name for each one that `...` covers."""
    if not ellipsis or port.rank < named:
        rules.rank(port, named)
    return tuple(f"...{index}" for index in range(port.rank - named))


def expand(names: Sequence[str], hidden: Names) -> Names:
    return tuple(each for name in names for each in (hidden if name == "..." else (name,)))


def reshaped(x: Lowering | Port, shape: Shape) -> Lowering:
    return method(x, "reshape", *(shape or [()]))


def names_in(groups: Sequence[Names]) -> list[str]:
    return [name for group in groups for name in group]


class RearrangeArgs(Args):
    equation = Text.field(REQUIRED, "The input's axes, `->`, and the result's axes.", alias="pattern")
    _ = KEYWORD_ONLY
    sizes = SIZES
    parts: Shape
    order: tuple[int, ...]
    #: The sizes of the reordered parts once new axes have theirs, if there are any.
    expanded: Shape | None
    splits: bool
    merges: bool


class Rearrange(BuiltIn[RearrangeArgs]):
    """Splits, reorders and merges axes by name, in einops' notation.

    Parentheses group names into one axis, `1` is an axis of size 1, and `...` stands for the axes that are
    not named. Keywords give the sizes that a split needs: `rearrange("b t (h d) -> b h t d", h=8)`.

    The batch may be named like any other axis, and the result's first axis is the batch from then on:
    `"b t c -> (b t) c"` folds frames into it, and `"(b t) c -> b t c"` with `t=T` takes them out again.
    """

    identity = "rearrange@1"
    takes_only_sizes = True
    passes = "all"
    ports = "x[*]:any -> out[*]"
    examples = (
        'input: [B, 3, H, W]\nrearrange("b c h w -> b (h w) c")',
        'input: [B, T, 15]\nrearrange("b t (h d) -> b h t d", h=3)',
        'input: [B, T, 7]\nrearrange("b t d -> (b t) d")\nlinear(5)\nrearrange("(b t) d -> b t d", t=T)',
    )
    #: Whether the result may have axes that the input lacks.
    adds_axes = False

    def solve(self, a: RearrangeArgs, rules: Rules) -> None:
        before, after = self.read(a, rules)
        sizes = dict(a.sizes)
        names = names_in(before)
        added = [name for name in names_in(after) if name not in names]
        for name in added:
            if name not in sizes:
                refuse_pattern(rules, f"the new axis `{name}` needs a size, as in `{name}=2`")
        names += added
        for name, size in sizes.items():
            if not SIZES.accepts_number(size):
                rules.refuse(f"`{name}` must be an int {SIZES.constraints}", code="E_ARGUMENT")
            rules.at_least(size, 1, f"`{name}` must be at least 1, but it is {{0}}")
            if name not in names:
                rules.refuse(f"the pattern has no axis `{name}`", code="E_ARGUMENT")
        open_groups = [group for group in before if len(set(group) - set(sizes)) > 1]
        for group, size in zip(before, a.x.shape, strict=True):
            self.split_axis(rules, group, size, sizes)
        if open_groups:
            rules.infer("sizes", a.sizes | {name: sizes[name] for name in names_in(open_groups)})
        a.parts = tuple(1 if name in added else sizes[name] for name in names)
        a.expanded = tuple(sizes[name] for name in names_in(after)) if added else None
        a.order = tuple(names.index(name) for name in names_in(after))
        a.out = tuple(product(sizes[name] for name in group) for group in after)
        a.out_extremes = rules.extremes(a.x)
        a.splits, a.merges = (any(len(group) != 1 for group in side) for side in (before, after))
        if a.x.has_batch:
            a.has_batch, a.crosses_batch = bool(before[BATCH]), before[:1] != after[:1]
        features = None if a.x.features is None else before[a.x.features]
        if features and features in after[example_axes(a.x).start :]:
            a.features = after.index(features)
        else:
            a.features = 1 if a.x.has_batch and (len(before), len(after)) == (2, 4) else None

    def read(self, a: RearrangeArgs, rules: Rules) -> tuple[list[Names], list[Names]]:
        """The axes of the input and of the result, with `...` spelt out."""
        if not re.fullmatch(f"{_SIDE}->{_SIDE}", a.equation):
            refuse_pattern(
                rules, 'expected names, `1`, `...` and unnested groups, as in "b c h w -> b (h w) c"'
            )
        left, right = (re.findall(rf"\([^)]*\)|{_ITEM}", side) for side in a.equation.split("->"))
        if any("..." in axis and axis != "..." for axis in left):
            refuse_pattern(rules, "`...` cannot be in parentheses on the left")
        listed = [names_in(self.groups(side, ("...",))) for side in (left, right)]
        for name in listed[0] + listed[1]:
            is_new = self.adds_axes and name != "..." and name not in listed[0]
            if any(names.count(name) != 1 for names in (listed[1:] if is_new else listed)):
                refuse_pattern(rules, f"`{name}` must appear exactly once on each side")
        hidden = hidden_axes(rules, a.x, len(left) - left.count("..."), "..." in left)
        return self.groups(left, hidden), self.groups(right, hidden)

    def groups(self, axes: Sequence[str], hidden: Names) -> list[Names]:
        groups: list[Names] = []
        for axis in axes:
            names = expand([name for name in re.findall(_ITEM, axis) if name != "1"], hidden)
            groups += [(name,) for name in names] if axis == "..." else [names]
        return groups

    def split_axis(self, rules: Rules, group: Names, size: Dim, sizes: dict[str, Dim]) -> None:
        """Adds the sizes of the names that share an axis of the input to `sizes`."""
        axis = f"`({' '.join(group)})`" if len(group) > 1 else f"`{group[0] if group else 1}`"
        missing = [name for name in group if name not in sizes]
        if len(missing) == 1:
            given = product(sizes[name] for name in group if name in sizes)
            message = f"the axis {axis} has size {{0}}, which is not a multiple of {{1}}"
            sizes[missing[0]] = size if len(group) == 1 else rules.quotient(size, given, message)
        else:
            sizes.update({name: rules.unknown(f"the size of `{name}`") for name in missing})
            message = f"the axis {axis} has size {{0}}, but the pattern makes it {{1}}"
            rules.equal(size, product(sizes[name] for name in group), message)

    def memory(self, a: RearrangeArgs) -> Memory:
        if a.expanded:
            return Memory("nothing", view=not a.merges)
        return Memory("nothing", view=list(a.order) == sorted(a.order) or not a.merges)

    def torch(self, a: RearrangeArgs) -> Lowering:
        if a.expanded is None and list(a.order) == sorted(a.order):
            return reshaped(a.x, a.out)
        moved = method(reshaped(a.x, a.parts) if a.splits or a.expanded else a.x, "permute", *a.order)
        moved = method(moved, "expand", *a.expanded) if a.expanded else moved
        return reshaped(moved, a.out) if a.merges else moved

    def causal(self, a: RearrangeArgs, time: Dim) -> bool:
        return a.parts.count(time) == 1


class RepeatByName(Rearrange):
    """`rearrange`, with new axes along which the tensor repeats."""

    adds_axes = True

    def __init__(self) -> None:
        self.identity = "repeat@1"  # As a class attribute, it would register a second `repeat`.


class EinsumArgs(Args):
    equation = Text.field(REQUIRED, "Each tensor's axes, `->`, and the result's.", alias="pattern")
    xs: tuple[Port, ...]
    terms: tuple[Names, ...]
    result: Names
    sizes: dict[str, Dim]


def stacked_first(names: Names, x: Lowering | Port, stacked: Sequence[str]) -> tuple[Names, Lowering | Port]:
    """Copies a stack of matrices whose last axis counts them. torch would copy them one at a time."""
    if not names or names[-1] not in stacked:
        return names, x
    order = sorted(range(len(names)), key=lambda axis: names[axis] not in stacked)
    return tuple([names[axis] for axis in order]), method(method(x, "permute", *order), "contiguous")


class Einsum(BuiltIn[EinsumArgs]):
    """Multiplies tensors and sums over the axes that the result does not name.

    Axes are letters, as in torch (`"bid,bjd->bij"`), or words with spaces between them, as in einops. Axes
    of one name have one size, and none stretches. More than two tensors are multiplied from left to right.

    Batches may be crossed, as in `"i d, j d -> i j"`. The result has a batch, on its first axis, unless every
    batch is summed over.
    """

    identity = "einsum@1"
    ports = "*xs[*] -> out[*]"
    examples = (
        'input q: [B, T, 7]\ninput k: [B, S, 7]\neinsum("btd,bsd->bts", q, k)',
        'input a: [B, 3]\ninput m: [B, 3, 5]\ninput b: [B, 5]\neinsum(a, m, b, "n i, n i j, n j -> n")',
        'input a: [B, 7]\ninput b: [N, 7]\neinsum(a, b, "i d, j d -> i j")',
    )
    keeps = "factors"

    def solve(self, a: EinsumArgs, rules: Rules) -> None:
        require_one_dtype(rules, a.xs)
        a.terms, a.result = self.read(a, rules)
        sizes: dict[str, Dim] = {}
        for term, x in zip(a.terms, a.xs, strict=True):
            for name, size in zip(term, x.shape, strict=True):
                label = name.rstrip("0123456789") if name.startswith("...") else name
                rules.equal(sizes.setdefault(name, size), size, f"`{label}` has the sizes {{0}} and {{1}}")
        if len(sizes) > len(ascii_letters):
            refuse_pattern(rules, f"torch takes at most {len(ascii_letters)} axis names")
        a.sizes = sizes
        a.out = tuple(sizes[name] for name in a.result)
        batches = {term[BATCH] for term, x in zip(a.terms, a.xs, strict=True) if x.has_batch}
        a.has_batch = not batches.isdisjoint(a.result)
        is_diagonal = any(name in batches for term in a.terms for name in term[1:])
        a.crosses_batch = bool(batches) and (batches != set(a.result[:1]) or is_diagonal)
        features = [term[x.features] for term, x in zip(a.terms, a.xs, strict=True) if x.features is not None]
        places = {a.result.index(name) for name in features if name in a.result[int(a.has_batch) :]}
        a.features = places.pop() if len(places) == 1 else None

    def read(self, a: EinsumArgs, rules: Rules) -> tuple[tuple[Names, ...], Names]:
        """The axes of each tensor and of the result, with `...` spelt out."""
        term = rf"(?:{_NAME}|\.\.\.|\s)*+"
        if not re.fullmatch(f"{term}(?:,{term})*+->{term}", a.equation):
            refuse_pattern(
                rules, 'expected the axes of each tensor, `->` and the result, as in "bid,bjd->bij"'
            )
        name = _NAME if re.search(r"[\w.]\s+[\w.]", a.equation) else r"\w"
        *terms, result = (re.findall(rf"{name}|\.\.\.", text) for text in re.split(",|->", a.equation))
        if len(terms) != len(a.xs):
            refuse_pattern(rules, f"the pattern is for {len(terms)} tensors, but the call has {len(a.xs)}")
        if any(term.count("...") > 1 for term in terms):
            refuse_pattern(rules, "a tensor can have `...` only once")
        for name in result:
            if result.count(name) > 1 or not any(name in term for term in terms):
                refuse_pattern(rules, f"the result's `{name}` must appear there once, and in a tensor")
        hidden: Names | None = None
        for names, x in zip(terms, a.xs, strict=True):
            if hidden is not None and "..." in names:
                rules.rank(x, len(expand(names, hidden)))
            covered = hidden_axes(rules, x, len(names) - names.count("..."), "..." in names)
            hidden = covered if "..." in names else hidden
        groups = [expand(names, hidden or ()) for names in (*terms, result)]
        return tuple(groups[:-1]), groups[-1]

    def steps(self, a: EinsumArgs) -> list[tuple[Names, Names, Names]]:
        """Each product of two tensors: the axes of both, and those that the rest still needs."""
        steps, left = [], a.terms[0]
        for index, right in enumerate(a.terms[1:], start=2):
            needed = names_in([*a.terms[index:], a.result])
            kept = tuple(name for name in dict.fromkeys(left + right) if name in needed)
            steps.append((left, right, kept if index < len(a.terms) else a.result))
            left = kept
        return steps

    def macs(self, a: EinsumArgs) -> Dim:
        total: Dim = 0
        for left, right, kept in self.steps(a):
            summed = product(a.sizes[name] for name in set(left) & set(right) - set(kept))
            if summed != 1:
                total = total + summed * product(a.sizes[name] for name in kept)
        return total

    def torch(self, a: EinsumArgs) -> Lowering | Port:
        letters: dict[str, str] = {}
        for name in a.sizes:
            free = [letter for letter in ascii_letters if letter not in letters.values()]
            letters[name] = name[0] if name[0] in free else free[-1]

        def equation(*groups: Names) -> str:
            *terms, result = ("".join(letters[name] for name in group) for group in groups)
            return f"{','.join(terms)}->{result}"

        if len(a.xs) == 1:
            return call("torch.einsum", equation(*a.terms, a.result), *a.xs)
        left: Lowering | Port = a.xs[0]
        for (own, other, kept), x in zip(self.steps(a), a.xs[1:], strict=True):
            stacked = [name for name in own if name in other and name in kept]
            is_product = all(set(one) - set(two) for one, two in ((own, other), (other, own), (own, kept)))
            (own, left), (other, right) = (
                stacked_first(names, tensor, stacked if is_product else ())
                for names, tensor in ((own, left), (other, x))
            )
            left = call("torch.einsum", equation(own, other, kept), left, right)
        return left

    def causal(self, a: EinsumArgs, time: Dim) -> bool:
        return list(a.sizes.values()).count(time) == 1 and time in a.out
