"""A block call in a loop that is bound to do what an earlier iteration's did is copied, and does not run.

That is so if the block and its arguments are the same, and `State.effects` has not changed since.
"""

from collections.abc import Hashable, Mapping
from typing import Any

from netdsl.builder.drafts import BlockStep, DraftBlock, DraftLoop, DraftNode, Frame, OpStep, Step, Tensor
from netdsl.builder.scopes import Scopes
from netdsl.builder.state import State


def arguments_key(state: State, arguments: Mapping[str, Any]) -> Hashable:
    """Only numbers and tensors go by their value and type. The step keeps the others, and so their ids."""
    parts: list[Hashable] = []
    for value in arguments.values():
        if type(value) is Tensor:
            parts.append((state.up_to_date(value.type), state.optional and state.optional.name_of(value)))
        else:
            parts.append(repr(value) if type(value) in (int, float) else id(value))
    return tuple(parts)


class Original:
    """A call that has just ended, with one result and no effects. It took `steps` and made `layers`."""

    def __init__(self, step: BlockStep, steps: int, layers: int) -> None:
        self.step, self.steps, self.layers = step, steps, layers
        #: The result on each side of the blocks' edges, as far as only the caller may yet use it.
        self.unused: list[Tensor] = []
        link: Tensor | None = step.outputs[0]
        while link and not link.used:
            self.unused.append(link)
            link = link.source


class Copy:
    """Fills a step that has its name and inputs."""

    def __init__(self, scopes: Scopes, original: Original, step: BlockStep) -> None:
        self._scopes, self._offset = scopes, step.statement - original.step.statement
        self._tensors: dict[Tensor, Tensor] = {}
        self._frames: dict[int, Frame | None] = {id(original.step.frame): step.frame}
        self._block(original.step, step)
        for tensor in original.unused:
            if tensor in self._tensors:
                self._tensors[tensor].used = False
        self.result = step.outputs[0]
        self.result.name = None

    def _block(self, old: BlockStep, new: BlockStep) -> None:
        block = new.block = DraftBlock(old.block.name, f"{new.path}.", old.block.arguments)
        self._scopes.note_copy(old, new)
        for parameter, outer in zip(old.block.parameters, new.inputs, strict=True):
            block.parameters.append(self._tensor(parameter, block, None, outer))
        block.body = self._body(old.block.body, block)
        block.results = [self._tensors[result] for result in old.block.results]
        for output, result in zip(old.outputs, block.results, strict=True):
            new.outputs.append(self._tensor(output, new.parent, new, result))

    def _body(self, body: list[DraftNode], block: DraftBlock) -> list[DraftNode]:
        return [
            DraftLoop([self._body(iteration, block) for iteration in node.iterations])
            if isinstance(node, DraftLoop)
            else self._step(node, block)
            for node in body
        ]

    def _step(self, old: Step, block: DraftBlock) -> Step:
        inputs = list(map(self._tensors.__getitem__, old.inputs))
        new = type(old)(old.site, block, inputs, old.statement + self._offset, self._frame(old.frame))
        new.name, new.run = old.name, old.run
        block.members.append(new)
        if isinstance(old, OpStep) and isinstance(new, OpStep):
            new.operation = old.operation
            for output in old.outputs:
                new.outputs.append(self._tensor(output, block, new, None))
        elif isinstance(old, BlockStep) and isinstance(new, BlockStep):
            self._block(old, new)
        return new

    def _tensor(self, old: Tensor, block: DraftBlock, step: Step | None, source: Tensor | None) -> Tensor:
        new = self._tensors[old] = Tensor(old.type, block, step, source)
        new.name, new.used = old.name, old.used
        return new

    def _frame(self, old: Frame | None) -> Frame | None:
        if old and id(old) not in self._frames:
            self._frames[id(old)] = old._replace(outer=self._frame(old.outer))
        return self._frames[id(old)]
