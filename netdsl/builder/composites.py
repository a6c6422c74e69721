"""Joins a composite operator to the block that it expands to, once its widths are known."""

from typing import Any

from netdsl.builder.blame import Blame
from netdsl.builder.drafts import DraftBlock, OpStep, Tensor
from netdsl.builder.layers import Layers
from netdsl.builder.open_widths import settle_widths
from netdsl.builder.scopes import Scopes
from netdsl.builder.state import State
from netdsl.builder.to_ir import Converter
from netdsl.builder.weight_settings import WeightSettings
from netdsl.ir.nodes import Block, BlockCall
from netdsl.operators.lowering import Port


class Composites:
    def __init__(self, state: State, layers: Layers) -> None:
        self.state, self.layers = state, layers
        #: The user's layer that each step inside a composite belongs to.
        self.owners: dict[OpStep, OpStep] = {}
        #: The settings made inside composites. Their keys are relative to the composite.
        self._settings: dict[DraftBlock, WeightSettings] = {}
        self._solved_before = 0

    def begin(self, step: OpStep, block: DraftBlock) -> dict[str, Any]:
        """Gives the block its parameters. Returns the layer's values by name, with those for its ports."""
        state, operation = self.state, step.operation
        state.reporter.composite = self.owners.get(step, step)
        self._solved_before = len(self.layers.solved)
        for tensor, port in zip(step.inputs, operation.ports, strict=True):
            type = state.refreshed(tensor)
            parameter = Tensor(state.type(type.shape, type.dtype, type.features, type.has_batch), block)
            parameter.name = port.partition("[")[0]
            block.parameters.append(parameter)
        return {name: _with_tensors(value, block) for name, value in vars(operation.args).items()}

    def end(self, step: OpStep, scopes: Scopes, settings: WeightSettings, result: Any) -> None:
        block = scopes.current.block
        if not self.state.reporter.has_errors():
            block.results = list(map(scopes.consume, result if isinstance(result, tuple) else (result,)))
            self._check_results(step, block)
        if settings.given:
            self._settings[block] = settings
        settle_widths(self.state)
        self.owners |= dict.fromkeys(self.layers.solved[self._solved_before :], self.owners.get(step, step))
        step.operation.block = block

    def _check_results(self, step: OpStep, block: DraftBlock) -> None:
        solver, message = self.state.solver, "its block gives {0} where its pattern says {1}"
        for declared, tensor in zip(step.operation.types, block.results, strict=True):
            for found, wanted in zip(tensor.shape, declared.shape, strict=True):
                blame = Blame(step.span, None, message, found, wanted)
                if found != wanted and (conflict := solver.require(found, "==", wanted, blame)):
                    solver.conflicts.append(conflict)

    def pass_settings_out(self, root: Block, outer: WeightSettings, converter: Converter) -> None:
        """Makes `init=`, `trainable=` and `tie=` inside composites hold for every layer that uses them."""
        inner = {converter.blocks[draft]: settings for draft, settings in self._settings.items()}
        for block, settings in inner.items():
            settings.apply(block, converter.calls, is_whole=True)

        def adopt(block: Block, prefix: str) -> None:
            for call in block.members:
                if call.block:
                    inside = prefix if isinstance(call, BlockCall) else f"{prefix}{call.path}."
                    adopt(call.block, inside)
                    if call.block in inner:
                        outer.adopt(inner[call.block], inside)

        if inner:
            adopt(root, "")


def _with_tensors(value: Any, block: DraftBlock) -> Any:
    if isinstance(value, Port):
        return block.parameters[value.slot]
    return tuple(_with_tensors(item, block) for item in value) if type(value) is tuple else value
