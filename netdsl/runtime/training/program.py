"""Runs a network's layers by its plan of packing, on the modules of a built model."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property, partial
from itertools import groupby
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from netdsl.analysis.live_positions import Live, Placed, Positions, Step
from netdsl.analysis.packing import Plan, chunk_rows
from netdsl.ir.nodes import Call, Value
from netdsl.operators import traits
from netdsl.operators.positions import Cut, Keys, Labels, SamePosition
from netdsl.runtime.hooks import kind_of
from netdsl.runtime.training.as_built import GATHERING, expectation
from netdsl.runtime.training.attention import PackedAttention
from netdsl.runtime.training.budget import Snapshot, recomputed_block, recomputing
from netdsl.runtime.training.layer_code import compile_layers
from netdsl.runtime.training.packing import DropoutAsUnpacked, Packing, Packings, drops_out
from netdsl.shapes.dims import evaluate

if TYPE_CHECKING:
    from ops.impl import chunked_loss
else:
    from netdsl.ops.impl import chunked_loss


class Program:
    """What all calls with the same optional inputs share. `fresh` is a model as it was built."""

    def __init__(self, plan: Plan, fresh: nn.Module, load: Callable[[str, object], Any]) -> None:
        self.plan, found = plan, plan.found
        self.code = compile_layers([step.operation for step in found.steps], lambda text: load(text, self))
        self.paths = [self._module_path(step, fresh) for step in found.steps]
        self.getters = [path and attrgetter(path) for path in self.paths]
        self.read_by = [found.read_by(index) for index in range(len(found.steps))]
        self.early = [at for at, step in enumerate(found.steps) if found.early.issuperset(step.outputs)]
        free = plan.untouched - set(self.early)
        touched = {path for index, path in enumerate(self.paths) if index not in free}
        self.expected = expectation(fresh, set(self.paths) - touched)
        self.has_early_module = any(self.paths[at] for at in self.early)
        elsewhere = {*self.early, *(index for chain in plan.heads.values() for index in chain)}
        self.order = [index for index in range(len(found.steps)) if index not in elsewhere]
        #: The values that each step of `order` reads, and the last to read each value.
        self.needs = {
            index: [value for at in (*plan.heads.get(index, ()), index) for value in found.steps[at].inputs]
            for index in self.order
        }
        self.last_reader = {value: index for index, values in self.needs.items() for value in values}
        self.last_reader |= dict.fromkeys([*found.outputs.values(), *found.early], len(found.steps))
        active = [*plan.packed, *plan.heads]
        self.sets = {live for at in active for live in (found.needed[at], *self.read_by[at]) if live}

    def _module_path(self, step: Step, fresh: nn.Module) -> str:
        code = self.code[step.operation]
        if not code.has_module:
            return ""
        if step.operation.weights or step.operation.buffers:
            return step.path
        # A named layer without weights is a generated class around its line, and holds the module as `n0`.
        is_inside = code.wraps_module and "n0" in getattr(attrgetter(step.path)(fresh), "_modules", ())
        return f"{step.path}.n0" if is_inside else step.path


class Held(NamedTuple):
    tensor: Tensor
    #: None if it has all its positions.
    packing: Packing | None = None


class Run:
    """One call. Making it works out the live positions, and uses no weight."""

    def __init__(
        self, program: Program, model: nn.Module, inputs: Mapping[str, Tensor], sizes: Mapping[str, int]
    ) -> None:
        self.program, self.found, self.model, self.sizes = program, program.plan.found, model, sizes
        self.early = {self.found.inputs[name]: tensor for name, tensor in inputs.items()}
        for index in program.early:
            step = self.found.steps[index]
            results = self._layer(index, [self.early[value] for value in step.inputs])
            self.early.update(zip(step.outputs, results, strict=True))
        self.packings = Packings(self.early, sizes, next(iter(inputs.values())).device)

    @property
    def is_empty(self) -> bool:
        return any(not self.packings[live].count for live in self.program.sets)

    @cached_property
    def has_dropout(self) -> bool:
        return drops_out(self.model)

    def shares(self) -> dict[str, float]:
        """By path, the part of its positions that a layer runs on."""
        plan, shares = self.program.plan, dict[str, float]()
        for index in (*plan.packed, *(chain[0] for chain in plan.heads.values())):
            live, path = self.found.needed[index], self.found.steps[index].path
            if isinstance(reads := self.found.reads[index], Keys) and reads.source == 0:
                live = self.program.read_by[index][0]
            share = self.packings[live].share if live else 1.0
            shares[path] = max(share, shares.get(path, 0.0))
        return shares

    def outputs(self, recomputed: Collection[Call] = ()) -> Tensor | dict[str, Tensor]:
        """The blocks in `recomputed` save only their inputs."""
        values = {value: Held(tensor) for value, tensor in self.early.items()}
        gathering, order = vars(self.model).get(GATHERING, ()), self.program.order

        def block_of(index: int) -> Call | None:
            calls = self.found.steps[index].calls
            return next((call for call in calls if call in recomputed or call.path in gathering), None)

        groups = groupby(order, block_of) if recomputed or gathering else [(None, iter(order))]
        for block, indices in groups:
            if block is None:
                self._run_steps(list(indices), values)
            else:
                self._run_block(list(indices), values, block, block in recomputed)
        outputs = {name: self._take(values[value], None) for name, value in self.found.outputs.items()}
        outputs = {name: x.contiguous() if x.ndim == 4 else x for name, x in outputs.items()}
        return outputs if len(outputs) > 1 else outputs.popitem()[1]

    def _run_block(self, indices: list[int], values: dict[Value, Held], call: Call, again: bool) -> None:
        read = {value for index in indices for value in self.program.needs[index]}
        packings = {value: held.packing for value, held in values.items() if value in read}

        def run(*tensors: Tensor) -> dict[Value, Held]:
            own = dict(zip(packings, map(Held, tensors, packings.values()), strict=True))
            self._run_steps(indices, own)
            return {value: held for value, held in own.items() if value not in packings}

        block, tensors = self.model.get_submodule(call.path), [values[value].tensor for value in packings]
        if GATHERING in vars(block):
            with recomputing(self.model, [call] if again else []):
                values.update(block(*tensors, _instead=run))
        else:
            values.update(recomputed_block(block, run, *tensors))
        for value in [value for value in packings if self.program.last_reader[value] <= indices[-1]]:
            del values[value]

    def _run_steps(self, indices: list[int], values: dict[Value, Held]) -> None:
        program = self.program
        for index in indices:
            step = self.found.steps[index]
            if index in program.plan.heads:
                results = [Held(self._loss(index, values))]
            elif index not in program.plan.packed:
                results = self._padded(index, values)
            elif isinstance(reads := self.found.reads[index], Keys):
                results = [self._attention(index, reads, values)]
            else:
                results = self._packed(index, values)
            values.update(zip(step.outputs, results, strict=True))
            for value in program.needs[index]:
                if program.last_reader[value] == index:
                    values.pop(value, None)

    def _module(self, index: int) -> Any:
        getter = self.program.getters[index]
        return getter(self.model) if getter else None

    def _layer(self, index: int, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        return self.program.code[self.found.steps[index].operation].run(
            self._module(index), inputs, self.sizes
        )

    def _take(self, held: Held, packing: Packing | None) -> Tensor:
        if held.packing is None:
            return held.tensor if packing is None else packing.pack(held.tensor)
        return packing.select(held.tensor, held.packing) if packing else held.packing.unpack(held.tensor)

    def _packing(self, live: Live, value: Value) -> Packing:
        return self.packings[live or Positions(value.shape[:2], frozenset([Placed(None, None, None, None)]))]

    def _dropout(self, packing: Packing | None) -> Any:
        return DropoutAsUnpacked(packing) if self.has_dropout and packing else nullcontext()

    def _padded(self, index: int, values: dict[Value, Held]) -> list[Held]:
        """An infinity at a skipped position, as from a division by 0, would make a gradient NaN."""
        held, needed = [values[value] for value in self.found.steps[index].inputs], self.found.needed[index]
        if (
            needed
            and isinstance(self.found.reads[index], SamePosition)
            and index not in self.program.plan.untouched
        ):
            packing = self.packings[needed]
            inputs = [
                packing.unpack(self._take(x, packing), filler=1) if live else self._take(x, None)
                for x, live in zip(held, self.program.read_by[index], strict=True)
            ]
            return [Held(packing.pack(result), packing) for result in self._layer(index, inputs)]
        return list(map(Held, self._layer(index, [self._take(x, None) for x in held])))

    def _packed(self, index: int, values: dict[Value, Held]) -> list[Held]:
        step, inputs = self.found.steps[index], []
        packing, rank = self._packing(self.found.needed[index], step.outputs[0]), len(step.outputs[0].shape)
        for value, live in zip(step.inputs, self.program.read_by[index], strict=True):
            x = self._take(values[value], packing if live else None)
            if (
                not live
                and x.ndim > rank - 2
                and traits.mixes(step.operation.operator, step.operation.args) == ()
            ):
                x = x[(None,) * (rank - x.ndim)]
                x = x if x.shape[:2] == (1, 1) else packing.pack(x)
            inputs.append(x)
        with self._dropout(packing):
            return [Held(result, packing) for result in self._layer(index, inputs)]

    def _attention(self, index: int, reads: Keys, values: dict[Value, Held]) -> Held:
        step, needed = self.found.steps[index], self.found.needed[index]
        x, source = step.inputs[0], step.inputs[reads.source]
        queries, keys = (
            self._packing(needed, x),
            self._packing(self.program.read_by[index][reads.source], source),
        )
        context = self._take(values[source], keys)
        asking = queries.select(context, keys) if reads.source == 0 else self._take(values[x], queries)
        ports = list(zip(step.operation.ports, step.inputs, strict=True))[reads.source + 1 :]
        given = {port: self._take(values[value], None) for port, value in ports}
        attend = PackedAttention(self._module(index), queries, keys, self.has_dropout, self.packings.rows)
        out = attend(asking, context, **given)
        return Held(out, queries) if needed else Held(queries.unpack(out))

    def _loss(self, index: int, values: dict[Value, Held]) -> Tensor:
        steps, reads = self.found.steps, self.found.reads[index]
        assert isinstance(reads, Labels)
        # A cut between the head and the loss keeps the order of the rows that it leaves, so it need not run.
        chain = [at for at in self.program.plan.heads[index] if not isinstance(self.found.reads[at], Cut)]
        sets = self.found.live[steps[chain[0]].outputs[0]], self.program.read_by[index][0]
        rows, labelled = (self.packings[live] if live else None for live in sets)
        others = {at: [self._take(values[x], None) for x in steps[at].inputs[1:]] for at in (*chain, index)}
        x = self._take(values[steps[chain[0]].inputs[0]], rows)
        labels = others[index][reads.labels - 1]
        flat = x.flatten(0, -2), (labelled.pack(labels) if labelled else labels).long().flatten()
        size = chunk_rows(x.shape[-1], evaluate(steps[index].inputs[0].shape[-1], self.sizes))
        options: Any = {"ignore_index": reads.ignore_index, "reduction": reads.reduction}
        if reads.class_weights:
            options["weight"] = others[index][reads.class_weights - 1].detach()
        if reads.label_smoothing:
            options["label_smoothing"] = reads.label_smoothing
        if len(chain) == 1 and kind_of(layer := self._module(chain[0])) is nn.Linear and reads.takes_logits:
            losses = chunked_loss.linear_loss(layer, *flat, size, **options)
        else:
            loss: Any = F.cross_entropy if reads.takes_logits else F.nll_loss
            losses = chunked_loss.loss_in_chunks(self._head(chain, others, x), *flat, size, loss, **options)
        if reads.reduction != "none":
            return losses
        return labelled.unpack(losses[None]) if labelled else losses.view(labels.shape)

    def _head(
        self, chain: list[int], others: Mapping[int, list[Tensor]], x: Tensor
    ) -> Callable[[Tensor, slice], Tensor]:
        """Runs the steps on a chunk of the rows of `x`, now or in the backward pass."""
        layers = {at: layer for at in chain if isinstance(layer := self._module(at), nn.Module)}
        snapshot = Snapshot(part for layer in layers.values() for part in layer.modules())
        dropouts, ones = {}, (1,) * (x.ndim - 3)
        for at in [at for at, layer in layers.items() if drops_out(layer)]:
            live = self.found.live[self.found.steps[at].outputs[0]]
            everywhere = x.new_ones(1, x.shape[:-1].numel(), dtype=torch.bool)
            dropouts[at] = partial(
                DropoutAsUnpacked, self.packings[live] if live else Packing(everywhere), drawn=[]
            )

        def head(rows: Tensor, chunk: slice) -> Tensor:
            rows = rows.reshape(1, len(rows), *ones, -1)
            with snapshot:
                for at in chain:
                    with dropouts[at](chunk) if at in dropouts else nullcontext():
                        (rows,) = self._layer(at, [rows, *others[at]])
            return rows.flatten(0, -2)

        return head
