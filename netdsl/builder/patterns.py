"""Solves one layer: matches the port pattern, runs the operator's rules, and types the results."""

import re
from functools import partial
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
from netdsl.operators.arguments import IntKind
from netdsl.operators.lowering import Port
from netdsl.operators.pattern import DTYPE_CLASSES, DTYPES, FLOATS, PortPattern, axis_value, parse_pattern
from netdsl.operators.rules import Advice
from netdsl.shapes.dims import Dim, Poly, Shape, show_shape


class LayerMatch:
    def __init__(self, state: State, step: OpStep, operation: DraftOperation, is_trial: bool = False) -> None:
        self.state, self.step, self.operation = state, step, operation
        self.operator, self.a = operation.operator, operation.args
        self.rules = LayerRules(
            state,
            step,
            operation,
            None if is_trial else partial(_would_pass, state, step, dict(vars(self.a))),
        )
        self.pattern = parse_pattern(self.operator.pattern(self.a))
        self.ports: list[tuple[PortPattern, Port]] = [
            (pattern, port)
            for pattern in self.pattern.inputs
            if (value := getattr(self.a, pattern.name)) is not None
            for port in (value if pattern.variadic else (value,))
        ]
        #: The value of each name in the pattern, and the argument or the axis that gave it.
        self.dims: dict[str, Dim] = {}
        self.sources: dict[str, str | tuple[PortPattern, Port, int]] = {}
        self.between: Shape | None = None
        self.rank_is_lost = any(tensor.type.is_unknown for tensor in step.inputs)

    def solve(self) -> None:
        for name in self.operation.given:
            self._take_argument(name)
        if self.rank_is_lost and not self._guess_rank():
            self.recover()
            return
        self._check_dtypes()
        for pattern, port in self.ports:
            self._check_rank(pattern, port)
        if self.operator.works_on == "last":
            self._check_features("last")
        self._match_axes()
        vars(self.a).update(self.dims, between=self.between or ())
        self._infer_arguments()
        self.operator.solve(self.a, self.rules)
        self._check_features(getattr(self.a, "works_on", self.operator.works_on))
        for pattern in self.pattern.outputs:
            self._add_results(pattern)

    def _take_argument(self, name: str) -> None:
        argument, value = self.operator.by_name[name], getattr(self.a, name)
        if isinstance(value, Poly) and isinstance(argument, IntKind) and argument.low >= 0:
            self.rules.at_least(value, argument.low, f"`{name}` must be at least {{1}}, but it is {{0}}")
        if type(value) in (int, Poly):
            self.dims[argument.dim or name], self.sources[argument.dim or name] = value, name

    def _guess_rank(self) -> bool:
        """Gives an input of lost rank, of which only the last axis is known, the rank that its port takes."""
        pattern, port = self.ports[0]
        if len(self.ports) > 1 or pattern.axes is None:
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
        self.ports, self.rank_is_lost = [(pattern, port)], False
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

    def _check_features(self, works_on: str | None) -> None:
        port, name = self.ports[0][1], self.operator.name
        if port.features is None:
            return
        if works_on == "last" and port.rank >= 4 and port.features != port.rank - 1:
            order = ", ".join(
                str(axis) for axis in (*range(1, port.rank), port.features) if axis != port.features
            )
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
        formulas = []
        for pattern, port in self.ports:
            if pattern.axes is None:
                continue
            spanned = 0
            for axis, name in enumerate(pattern.names_by_axis(port.rank)):
                if name == "...":
                    self._match(f"...{spanned}", pattern, port, axis)
                    spanned += 1
                elif name.isidentifier():
                    self._match(name, pattern, port, axis)
                else:
                    formulas.append((name, pattern, port, axis))
            if pattern.rank is None:
                self.between = tuple([self.dims[f"...{index}"] for index in range(spanned)])
        for formula, pattern, port, axis in formulas:
            message = f"axis {axis} of `{pattern.name}` must be {formula}, which is {{0}}, not {{1}}"
            self.rules.equal(self._formula(formula), port.shape[axis], message)
        self.dims = {name: dim for name, dim in self.dims.items() if name[0] != "."}

    def _formula(self, formula: str) -> Dim:
        while True:
            try:
                return axis_value(formula, self.dims)
            except KeyError as missing:
                self.dims[missing.args[0]] = self.rules.unknown(f"`{missing.args[0]}`")

    def _match(self, name: str, pattern: PortPattern, port: Port, axis: int) -> None:
        found = port.shape[axis]
        known = self.dims.setdefault(name, found)
        source = self.sources.setdefault(name, (pattern, port, axis))
        if known == found:
            return
        # If this fails, neither value can be trusted in the results.
        del self.dims[name]
        if isinstance(source, str):
            self.rules.equal(
                known, found, f"`{source}` is {{0}}, but axis {axis} of the input has size {{1}}", source
            )
        elif source[2] == axis:
            self.rules.equal(
                known,
                found,
                f"`{source[0].name}` and `{pattern.name}` differ on axis {axis}: {{0}} and {{1}}",
            )
        else:
            message = (
                f"axis {source[2]} of `{source[0].name}` is {{0}}, "
                f"but axis {axis} of `{pattern.name}` is {{1}}"
            )
            self.rules.equal(known, found, message)
        self.dims[name] = known

    def _infer_arguments(self) -> None:
        values = vars(self.a)
        for argument in self.operator.inferable:
            name = argument.name
            if name not in self.operation.given:
                dim = argument.dim or name
                if dim not in self.dims:
                    self.dims[dim] = self.rules.unknown(f"`{name}`", name)
                self.operation.arguments[name] = values[name] = values[dim] = self.dims[dim]

    def _shape(self, pattern: PortPattern, values: Any) -> Shape:
        assert pattern.axes is not None
        shape: list[Dim] = []
        for axis in pattern.axes:
            if axis == "...":
                shape += self.between or ()
            else:
                shape.append(values[axis] if axis.isidentifier() else axis_value(axis, values))
        return tuple(shape)

    def _add_results(self, pattern: PortPattern) -> None:
        if pattern.axes is not None:
            shapes = [self._shape(pattern, vars(self.a))]
        else:
            shapes = getattr(self.a, pattern.name) if pattern.variadic else [getattr(self.a, pattern.name)]
        for index, shape in enumerate(shapes):
            self.operation.results.append(f"{pattern.name}[{index}]" if pattern.variadic else pattern.name)
            self.operation.types.append(self._type(pattern, self.state.solver.resolve_shape(tuple(shape))))

    def _type(self, pattern: PortPattern, shape: Shape) -> DraftType:
        rank = len(shape)
        if rank > limits.RANK:
            self.rules.refuse(f"a tensor has at most {limits.RANK} axes", code="E_LIMIT")
        alike = [(given, port) for given, port in self.ports if port.rank == rank]
        features = next((port.features for _, port in alike if port.features is not None), None)
        if self.operator.features is not None:
            features = self.operator.features
        # `a.features` overrides it, unless that is an argument's name.
        if "features" not in self.operator.by_name:
            features = getattr(self.a, "features", features)
        features = None if features is None or rank == 1 else features % rank
        return self.state.type(shape, self._dtype(pattern), features, self._rank_choice(pattern, rank))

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
        known = {name: dim for name, dim in self.dims.items() if name in self.sources or self.rank_is_lost}
        for pattern in self.pattern.outputs:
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
        return state.type(tuple(shape), dtype, None, self._rank_choice(pattern, len(shape)))


def _would_pass(state: State, step: OpStep, values: dict[str, Any], name: str, value: int) -> bool:
    """Solves a layer again with one argument changed, apart from the rest of the program."""
    operation = step.operation
    scratch = State(Budget(limits.STEPS), {})
    scratch.dtype, scratch.solver.origins = state.dtype, dict(state.solver.origins)
    args = operation.operator.record(**resolved(state.solver, values) | {name: value})
    trial = DraftOperation(operation.operator, args, {**operation.given, name: name}, operation.ports)
    try:
        LayerMatch(scratch, step, trial, is_trial=True).solve()
    except (Refusal, AlreadyReported):
        return False
    return operation.operator.by_name[name].accepts(value)


def _set_dtype(declaration: Span, dtype: str) -> tuple[Edit, ...]:
    """Edits an input's declaration, unless a flag such as `--input-shape` gave it."""
    old = re.search(r"\w*(?=\[)", declaration.text)
    source, start, _ = declaration
    return (
        (Edit(Span(source, start + old.start(), start + old.end()), dtype),)
        if old and source.name[0] != "-"
        else ()
    )
