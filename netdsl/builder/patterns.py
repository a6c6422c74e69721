"""Solves one layer: matches the port pattern, runs the operator's rules, and types the results."""

import re
from functools import cached_property, partial
from typing import Any

from netdsl import limits
from netdsl.builder.budget import Budget
from netdsl.builder.drafts import DraftOperation, DraftType, OpStep
from netdsl.builder.failures import AlreadyReported
from netdsl.builder.inferred_values import resolved
from netdsl.builder.rules import LayerRules
from netdsl.builder.state import State
from netdsl.diagnostics.diagnostic import Edit, Fix, Refusal
from netdsl.diagnostics.source import Span
from netdsl.operators.arguments import Argument, IntKind
from netdsl.operators.declaration import Operator
from netdsl.operators.lowering import Port
from netdsl.operators.pattern import DTYPE_CLASSES, DTYPES, FLOATS, PortPattern, axis_value, parse_pattern
from netdsl.operators.record import Args
from netdsl.operators.rules import Advice
from netdsl.shapes.dims import Dim, Poly, Shape, product, show_shape


class Layout:
    """Where a pattern's names lie in the inputs. It depends on all of their types but the sizes."""

    def __init__(self, text: str, a: Args) -> None:
        self.text, self.pattern = text, parse_pattern(text)
        #: The pattern and the slot of each input.
        self.slots: list[tuple[PortPattern, int]] = [
            (pattern, port.slot)
            for pattern in self.pattern.inputs
            if (value := getattr(a, pattern.name)) is not None
            for port in (value if pattern.variadic else (value,))
        ]
        #: Whether inputs of these dtypes and ranks are known to fit. The next two are filled in by then.
        self.fits = False
        #: For each input with a pattern: its slot, its named axes, and the axes that `...` covers.
        self.named: list[tuple[int, list[tuple[int, str]], slice | None]] = []
        self.formulas: list[tuple[int, int, str]] = []
        #: The dtype, feature axis, batch and choice of rank of a result, by what else decides them.
        self.results: dict[tuple[Any, ...], tuple[str, int | None, bool, int | None]] = {}

    def place_names(self, inputs: list[Port]) -> None:
        for pattern, slot in self.slots:
            if pattern.axes is None:
                continue
            port, named = inputs[slot], []
            start = pattern.axes.index("...") if pattern.rank is None else 0
            for axis, name in enumerate(pattern.names_by_axis(port.rank)):
                if name == "..." or name.isidentifier():
                    named.append((axis, f"...{axis - start}" if name == "..." else name))
                else:
                    self.formulas.append((port.slot, axis, name))
            between = slice(start, start + port.rank - len(pattern.axes) + 1)
            self.named.append((port.slot, named, between if pattern.rank is None else None))
        self.fits = True


class LayerMatch:
    """`given` holds the call's values, for trying others. `layout` is that of a layer of the same form."""

    #: The names that neither an argument nor an axis gave a value, and the axes that `...` matched.
    left_open: tuple[str, ...] = ()
    between: Shape | None = None
    has_fixed_types = True
    has_open_input = has_unknown_input = rank_is_lost = False

    def __init__(
        self,
        state: State,
        step: OpStep,
        operation: DraftOperation,
        inputs: list[Port],
        given: dict[str, Any] | None = None,
        layout: Layout | None = None,
    ) -> None:
        self.state, self.step, self.operation, self.inputs = state, step, operation, inputs
        self.operator, self.a = operation.operator, operation.args
        self.rules = LayerRules(
            state, step, operation, partial(_would_pass, state, step, inputs, given) if given else None
        )
        text = self.operator.pattern(self.a)
        if len(inputs) == 1 and not inputs[0].has_batch and _can_spare_batch(self.operator, text, inputs[0]):
            text, self.a.B = text.replace("[B, ...", "[..."), 1
        self.layout = layout if layout and layout.text == text else Layout(text, self.a)
        #: The value of each name in the pattern.
        self.dims: dict[str, Dim] = {}
        #: The results' types with no inferred width put in.
        self.declared_types: list[DraftType] = []
        for tensor in step.inputs:
            if not tensor.type.is_fixed:
                self.has_fixed_types = False
                self.has_open_input |= bool(tensor.type.unknowns)
                if tensor.type.is_unknown:
                    self.has_unknown_input = self.rank_is_lost = True

    @cached_property
    def ports(self) -> list[tuple[PortPattern, Port]]:
        """The inputs with their patterns, less those that differ from an earlier one only in sizes."""
        tensors, distinct = self.step.inputs, dict[object, tuple[PortPattern, Port]]()
        for pattern, slot in self.layout.slots:
            if (key := (pattern.name, tensors[slot].type.form)) not in distinct:
                distinct[key] = pattern, self.inputs[slot]
        return list(distinct.values())

    def solve(self) -> None:
        operator, a, values = self.operator, self.a, vars(self.a)
        for name in self.operation.given:
            if type(value := values[name]) in (int, Poly):
                self._take_size(operator.by_name[name], value)
        if self.rank_is_lost and not self._guess_rank():
            self.recover()
            return
        if not self.layout.fits:
            self._check_form()
        self._match_axes()
        values |= self.dims
        values["between"] = self.between or ()
        if operator.inferable:
            self._infer_arguments()
        operator.solve(a, self.rules)
        works_on = getattr(a, "works_on", operator.works_on)
        if works_on == "channels" or (works_on == "last" and operator.works_on != "last"):
            self._check_features(works_on)
        for pattern in self.layout.pattern.outputs:
            self._add_results(pattern)

    def _take_size(self, argument: Argument, value: Dim) -> None:
        name = argument.name
        if isinstance(value, Poly) and isinstance(argument, IntKind) and argument.low >= 0:
            self.rules.at_least(value, argument.low, f"`{name}` must be at least {{1}}, but it is {{0}}")
        self.dims[argument.dim or name] = value

    def _check_form(self) -> None:
        self._check_dtypes()
        for pattern, port in self.ports:
            self._check_rank(pattern, port)
        # A layer may have another pattern for a use in which its last axis is not special.
        if self.operator.works_on == "last" and (
            self.ports[0][0].axes or self.layout.text == self.operator.ports
        ):
            self._check_features("last")
        self.layout.place_names(self.inputs)

    def _guess_rank(self) -> bool:
        """Gives an input of lost rank, of which only the last axis is known, the rank that its port takes."""
        pattern, port = self.ports[0]
        if len(self.inputs) > 1 or not pattern.axes:
            return False
        if pattern.rank is None:
            if pattern.axes[-1].isidentifier():
                self.dims.setdefault(pattern.axes[-1], port.shape[-1])
            return False
        dtype = (
            pattern.dtype if pattern.dtype in DTYPES else "int64" if pattern.dtype == "index" else port.dtype
        )
        port = port._replace(shape=(port.shape[0],) * (pattern.rank - 1) + port.shape[-1:], dtype=dtype)
        setattr(self.a, pattern.name, port)
        self.inputs, self.ports, self.rank_is_lost = [port], [(pattern, port)], False
        return True

    def _check_dtypes(self) -> None:
        compute = self.state.dtype
        floats = {port.dtype for pattern, port in self.ports if pattern.dtype in (None, "float")}
        for pattern, port in self.ports:
            kind = pattern.dtype or "float"
            if kind == "compute" or (kind == "float" and (self.operator.has_weights or len(floats) > 1)):
                kind = compute
            if port.dtype not in DTYPE_CLASSES.get(kind, (kind,)):
                wanted = {"float": "a float tensor", "number": "a number tensor", "index": "int64 or int32"}
                message = (
                    f"`{self.operator.name}` takes {wanted.get(kind, kind)} as `{pattern.name}`, "
                    f"not {port.dtype}"
                )
                self.rules.refuse(message, code="E_DTYPE", advice=self._dtype_advice(kind, port))

    def _dtype_advice(self, kind: str, port: Port) -> Advice | Fix | str:
        tensor = self.step.inputs[port.slot]
        dtype = DTYPE_CLASSES.get(kind, (kind,))[0]
        if dtype in FLOATS:
            hint = ", or look ids up with `embedding`" if port.dtype == "int64" else ""
            return Advice(f"convert it with `cast()`{hint}", insert="cast()", slot=port.slot)
        if tensor in self.state.declared_at:
            text = f"declare the input's dtype: `input {tensor.name}: {dtype}{show_shape(port.shape)}`"
            return Fix(text, _set_dtype(self.state.declared_at[tensor], dtype))
        return f'convert it with `cast("{dtype}")`'

    def _check_rank(self, pattern: PortPattern, port: Port) -> None:
        if pattern.axes is None:
            return
        if pattern.rank is not None:
            self.rules.fit_rank(port, [pattern.rank], pattern.shape_text)
            return
        least = len(pattern.axes) - 1
        self.rules.fit_rank(port, range(least, limits.RANK + 1), pattern.shape_text)
        if len(self.ports) == 1:
            return
        spanning = [
            (other, p.rank - len(other.axes) + 1)
            for other, p in self.ports
            if other.axes and other.rank is None
        ]
        if len(spanning) > 1:
            self.rules.fit_rank(port, [least + max(between for _, between in spanning)], "")

    def _check_features(self, works_on: str) -> None:
        port, name = self.inputs[self.layout.slots[0][1]], self.operator.name
        if port.features is None:
            return
        if works_on == "last" and port.rank >= 4 and port.features != port.rank - 1:
            order = ", ".join(str(axis) for axis in range(1, port.rank) if axis != port.features)
            advice = (
                "`flatten()` or `reshape` it first, "
                f"or move the features last with `permute({order}, {port.features})`"
            )
            if self.step.inputs[port.slot] in self.state.declared_at:
                advice += "; if the input is channels-last, say so with `feature_axis(-1)`"
            message = (
                f"`{name}` works on the last axis, "
                f"but the features of {show_shape(port.shape)} are on axis {port.features}"
            )
            self.rules.refuse(message, advice=Advice(advice, insert="flatten()", slot=port.slot))
        if works_on == "channels" and port.features != 1 and port.rank > 1 and port.shape[1] != 1:
            message = (
                f"`{name}` takes axis 1 of {show_shape(port.shape)} for the channels, "
                f"but the features are on axis {port.features}"
            )
            self.rules.warn("W_AXIS", message, self._channels_advice(port))

    def _channels_advice(self, port: Port) -> Advice:
        if port.features == port.rank - 1:
            if "channels_last" in self.operator.by_name:
                return Advice("pass `channels_last=True`", {"channels_last": True})
            if "axis" in self.operator.by_name:
                return Advice("pass `axis=-1`", {"axis": -1})
        others = [axis for axis in range(1, port.rank) if axis != port.features]
        move = f"permute({', '.join(map(str, [port.features, *others]))})"
        return Advice(f"move the features to axis 1 with `{move}`", insert=move, slot=port.slot)

    def _match_axes(self) -> None:
        dims = self.dims
        for slot, named, between in self.layout.named:
            shape = self.inputs[slot].shape
            for axis, name in named:
                found = shape[axis]
                if dims.setdefault(name, found) is not found:
                    self._match(name, slot, axis)
            if between and self.between is None:
                self.between = shape[between]
        for slot, axis, formula in self.layout.formulas:
            message = f"axis {axis} of `{self._port_name(slot)}` must be {formula}, which is {{0}}, not {{1}}"
            self.rules.equal(self._formula(formula), self.inputs[slot].shape[axis], message)
        if self.between:
            self.dims = {name: dim for name, dim in dims.items() if name[0] != "."}

    def _port_name(self, slot: int) -> str:
        return self.operation.ports[slot].partition("[")[0]

    def _formula(self, formula: str) -> Dim:
        while True:
            try:
                return axis_value(formula, self.dims)
            except KeyError as missing:
                self._leave_open(missing.args[0], None)

    def _leave_open(self, name: str, argument: str | None) -> None:
        self.dims[name] = self.rules.unknown(f"`{argument or name}`", argument)
        self.left_open += (name,)

    def _match(self, name: str, slot: int, axis: int) -> None:
        """Equates an axis with the argument or the earlier axis that has the same name."""
        known, found = self.dims[name], self.inputs[slot].shape[axis]
        if known == found:
            return
        values, arguments = vars(self.a), self.operator.by_name
        sizes = (given for given in self.operation.given if type(values[given]) in (int, Poly))
        argument = next((size for size in sizes if (arguments[size].dim or size) == name), None)
        if argument:
            message = f"`{argument}` is {{0}}, but axis {axis} of the input has size {{1}}"
        else:
            places = (
                (slot, axis) for slot, named, _ in self.layout.named for axis, at in named if at == name
            )
            first_slot, first_axis = next(places)
            first, own = self._port_name(first_slot), self._port_name(slot)
            if first_axis == axis:
                message = f"`{first}` and `{own}` differ on axis {axis}: {{0}} and {{1}}"
            else:
                message = f"axis {first_axis} of `{first}` is {{0}}, but axis {axis} of `{own}` is {{1}}"
        # If this fails, neither value can be trusted in the results.
        del self.dims[name]
        self.rules.equal(known, found, message, argument)
        self.dims[name] = known

    def _infer_arguments(self) -> None:
        values = vars(self.a)
        for argument in self.operator.inferable:
            name = argument.name
            if name not in self.operation.given:
                dim = argument.dim or name
                if dim not in self.dims:
                    self._leave_open(dim, name)
                self.operation.arguments[name] = values[name] = values[dim] = self.dims[dim]

    def _add_results(self, pattern: PortPattern) -> None:
        values = vars(self.a)
        if pattern.axes is not None:
            shape: list[Dim] = []
            for axis in pattern.axes:
                if axis == "...":
                    shape += self.between or ()
                else:
                    shape.append(values[axis] if axis.isidentifier() else axis_value(axis, values))
            self._add_result(pattern, pattern.name, tuple(shape))
        elif pattern.variadic:
            for index, part in enumerate(getattr(self.a, pattern.name)):
                self._add_result(pattern, f"{pattern.name}[{index}]", tuple(part))
        else:
            self._add_result(pattern, pattern.name, tuple(getattr(self.a, pattern.name)))

    def _add_result(self, pattern: PortPattern, name: str, shape: Shape) -> None:
        rank = len(shape)
        # `a.features` overrides the feature axis, unless that is an argument's name.
        override = (
            hasattr(self.a, "features") and "features" not in self.operator.by_name and (self.a.features,)
        )
        key = pattern.name, rank, override, self.a.out_dtype, self.a.has_batch, self.rules.opened
        if (traits := self.layout.results.get(key)) is None:
            if rank > limits.RANK:
                self.rules.refuse(f"a tensor has at most {limits.RANK} axes", code="E_LIMIT")
            features = override[0] if override else self._features(rank)
            features = None if features is None or rank <= 1 else features % rank
            traits = self._dtype(pattern), features, self._has_batch(rank), self._rank_choice(pattern, rank)
            self.layout.results[key] = traits
        result = self.state.type(shape, *traits)
        if result.dtype not in FLOATS and (extremes := self._extremes(shape)):
            result = DraftType(shape, *traits, False)
            result.extremes = extremes
        self.declared_types.append(result)
        if not result.is_fixed:
            self.has_fixed_types = False
        self.operation.results.append(name)
        self.operation.types.append(self.state.up_to_date(result) if result.unknowns else result)

    def _extremes(self, shape: Shape) -> tuple[Dim, ...] | None:
        """They hold for a view too, unless it leaves elements out."""
        if self.a.out_extremes or not self.operator.returns_view:
            wraps_around = any(type(x) is int and abs(x) >= 2**63 for x in self.a.out_extremes or ())
            return None if wraps_around else self.a.out_extremes
        extremes = self.rules.extremes(self.inputs[0])
        return extremes if extremes and product(self.inputs[0].shape) == product(shape) else None

    def _has_batch(self, rank: int) -> bool:
        if self.a.has_batch is None:
            return rank > 0 and any(port.has_batch for port in self.inputs)
        return rank > 0 and self.a.has_batch

    def _features(self, rank: int) -> int | None:
        if self.operator.features is not None:
            return self.operator.features
        alike = (port.features for _, port in self.ports if port.rank == rank)
        return next((axis for axis in alike if axis is not None), None)

    def _rank_choice(self, pattern: PortPattern, rank: int) -> int | None:
        """An open rank stays open through layers that take any rank and keep it."""
        if self.rules.opened:
            return self.rules.opened[0]
        kept = (
            port for given, port in self.ports if port.rank == rank and given.rank is pattern.rank is None
        )
        return next(filter(None, (self.step.inputs[port.slot].type.rank_choice for port in kept)), None)

    def _dtype(self, pattern: PortPattern) -> str:
        dtype: str = self.a.out_dtype or pattern.dtype or ""
        if dtype == "compute":
            return self.state.dtype
        if dtype in DTYPES:
            return dtype
        # Ids and masks do not pass their dtype on.
        carriers = (port.dtype for given, port in self.ports if given.dtype not in (*DTYPES, "index"))
        return next(carriers, self.state.dtype)

    def recover(self) -> None:
        """Types the results of a layer that failed. Only what the pattern declares is kept."""
        state, operation = self.state, self.operation
        state.poison([self.step.inputs, list(vars(self.a).values())])
        operation.results, operation.types = [], []
        known = {name: dim for name, dim in self.dims.items() if name not in self.left_open}
        for pattern in self.layout.pattern.outputs:
            if pattern.variadic:
                return
            operation.results.append(pattern.name)
            operation.types.append(self._recovered_type(pattern, known))

    def _recovered_type(self, pattern: PortPattern, known: dict[str, Dim]) -> DraftType:
        state, axes = self.state, pattern.axes or ("...",)
        values = {axis: known[axis] if axis in known else state.solver.failed_dim() for axis in axes}
        shape = [dim for axis in axes for dim in (self.between or () if axis == "..." else [values[axis]])]
        is_float = all(given.dtype in (None, "float", "compute", "index", "bool") for given, _ in self.ports)
        if self.rules.opened:
            # The failure may come from the rank alone, so what follows must still be able to raise it.
            shape, dtype = [state.solver.failed_dim()] * self.rules.opened[1], self._dtype(pattern)
        elif is_float and pattern.axes is not None and (pattern.rank or self.between is not None):
            dtype = state.dtype
        else:
            return state.unknown_type(values[axes[-1]])
        rank = len(shape)
        return state.type(tuple(shape), dtype, None, self._has_batch(rank), self._rank_choice(pattern, rank))


def _can_spare_batch(operator: Operator, text: str, port: Port) -> bool:
    """Whether a tensor is one axis short of `[B, ...]`, and the operator has no use for that axis."""
    (taken, *_), results = parse_pattern(text)
    if not operator.is_built_in or not taken.axes or taken.axes[:2] != ("B", "..."):
        return False
    is_local = operator.mixes in ((), (-1,)) or all(result.axes is None for result in results)
    return is_local and port.rank == len(taken.axes) - 2


def _would_pass(
    state: State, step: OpStep, inputs: list[Port], values: dict[str, Any], name: str, value: int
) -> bool:
    """Solves a layer again with one argument changed, apart from the rest of the program."""
    operation = step.operation
    scratch = State(Budget(limits.STEPS), {})
    scratch.dtype, scratch.solver.origins = state.dtype, dict(state.solver.origins)
    args = operation.operator.record(**resolved(state.solver, values) | {name: value})
    trial = DraftOperation(operation.operator, args, {**operation.given, name: name}, operation.ports)
    try:
        LayerMatch(scratch, step, trial, resolved(state.solver, inputs)).solve()
    except (Refusal, AlreadyReported):
        return False
    return operation.operator.by_name[name].accepts(value)


def _set_dtype(declaration: Span, dtype: str) -> tuple[Edit, ...]:
    """Edits an input's declaration, unless a flag such as `--input-shape` gave it."""
    old = re.search(r"\w*(?=\[)", declaration.text)
    source, start, _ = declaration
    if not old or source.name.startswith("-"):
        return ()
    return (Edit(Span(source, start + old.start(), start + old.end()), dtype),)
