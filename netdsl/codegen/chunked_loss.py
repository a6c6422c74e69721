"""Writes a `linear` that only feeds a `cross_entropy` as one call, which never holds all the logits."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from netdsl.analysis.liveness import liveness
from netdsl.analysis.packing import chunk_rows
from netdsl.codegen.library import Library
from netdsl.codegen.printing import Code, Part, Use, called, literal
from netdsl.codegen.recompute import own_code
from netdsl.ir.nodes import Arm, Block, Body, Call, Loop, OpCall
from netdsl.ir.walking import arms_of, walk
from netdsl.operators import traits
from netdsl.operators.lowering import ATOM, Lowering
from netdsl.operators.positions import Cut, Labels

_FUNCTION = "impl/chunked_loss.py:linear_cross_entropy"


class HeadLoss(NamedTuple):
    #: The head, perhaps a cut of its positions, and the loss.
    calls: list[OpCall]
    positions: slice | None
    options: Labels

    def code(self, library: Library, module: str) -> Code:
        """Its first input is that of the head, and the others are those of the loss."""
        options, (classes, width) = self.options, self.calls[0].operation.weights["weight"]
        assert isinstance(classes, int) and isinstance(width, int)
        arguments: list[list[Part]] = [[module], [Use(0)], [Use(options.labels)]]
        arguments.append([f"rows={chunk_rows(width, classes)}"])
        if cut := self.positions:
            arguments.append([f"positions=slice{literal((cut.start, cut.stop, cut.step))}"])
        if options.class_weights:
            arguments.append(["weight=", Use(options.class_weights, ATOM), ".detach()"])
        for name, default in (("ignore_index", -100), ("reduction", "mean"), ("label_smoothing", 0)):
            if getattr(options, name) != default:
                arguments.append([f"{name}={literal(getattr(options, name))}"])
        return called([own_code(library, _FUNCTION)], arguments)


def head_losses(block: Block) -> Iterator[HeadLoss]:
    live = liveness(block)
    makers = {value: call for call in live.times for value in call.outputs if live.reads[value] == 1}
    for loss in live.times:
        if not (isinstance(loss, OpCall) and isinstance(options := _reads(loss), Labels)):
            continue
        calls, head, positions = [loss], makers.get(loss.inputs[0]), None
        if isinstance(head, OpCall) and len(loss.inputs[0].shape) > 2:
            cut = _reads(head)
            if isinstance(cut, Cut) and cut.is_whole and isinstance(cut.cut, slice):
                calls, head, positions = [head, loss], makers.get(head.inputs[0]), cut.cut
        if options.takes_logits and isinstance(head, OpCall) and _is_linear(head):
            yield HeadLoss([head, *calls], positions, options)


def reserve_chunked_loss(library: Library, root: Block) -> None:
    """Copies the function if it may be called, before the program's variables take its names."""
    for block in (root, *(call.block for call in walk(root) if call.block)):
        for arm in arms_of(block.branch or Arm(block.body, block.results)):
            if any(head_losses(block._replace(body=arm.body, results=arm.results))):
                own_code(library, _FUNCTION)


def read_alike(calls: Sequence[Call]) -> bool:
    """Whether the counterparts of a call, in the blocks that share a class, have its options."""
    return all(_reads(call) == _reads(calls[0]) for call in calls)


def _reads(call: Call) -> object:
    return isinstance(call, OpCall) and traits.reads(call.operation.operator, call.operation.args)


def _is_linear(call: OpCall) -> bool:
    operator = call.operation.operator
    if call.block or not operator.is_built_in:
        return False
    code = operator.torch(call.operation.args)
    return isinstance(code, Lowering) and (code.form, code.target) == ("new", "nn.Linear")


def replace_calls(body: Body, new: Mapping[Call, Call]) -> Body:
    return tuple(
        Loop(tuple(replace_calls(iteration, new) for iteration in node.iterations))
        if isinstance(node, Loop)
        else new.get(node, node)
        for node in body
    )
