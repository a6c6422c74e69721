"""The ways to visit a network."""

from collections.abc import Iterable, Iterator, Mapping

from netdsl.ir.names import state_key
from netdsl.ir.nodes import Arm, Block, BlockCall, Branch, Call, Loop, Node, Operation, Value
from netdsl.operators.declaration import Weights


def calls_in(body: Iterable[Node]) -> Iterator[Call]:
    """The calls of a body in order, through its loops but not into its blocks."""
    for node in body:
        if isinstance(node, Loop):
            for iteration in node.iterations:
                yield from calls_in(iteration)
        else:
            yield node


def arms_of(choice: Arm | Branch) -> list[Arm]:
    """Each once, from that for no optional input on."""
    if isinstance(choice, Arm):
        return [choice]
    return list(dict.fromkeys([*arms_of(choice.absent), *arms_of(choice.given)]))


def walk(block: Block) -> Iterator[Call]:
    """Every call that the program wrote, each block's call before those inside it. Composites stay closed."""
    for call in calls_in(block.body):
        yield call
        if isinstance(call, BlockCall):
            yield from walk(call.block)


def layers_in(block: Block, prefix: str = "", *, repeats: bool = True) -> Iterator[tuple[str, Operation]]:
    """Every primitive layer under a block, with its path. `repeats=False` visits a shared one once."""
    for call in calls_in(block.body) if repeats else block.members:
        if isinstance(call, BlockCall):
            yield from layers_in(call.block, prefix, repeats=repeats)
        elif call.block:
            yield from layers_in(call.block, f"{prefix}{call.path}.", repeats=repeats)
        else:
            yield prefix + call.path, call.operation


def weights_in(block: Block) -> Weights:
    """The shape of every parameter under a block, by state-dict key."""
    layers = layers_in(block, repeats=False)
    return {state_key(path, key): shape for path, layer in layers for key, shape in layer.weights.items()}


def own_weights(call: Call) -> Weights:
    """The shapes of a call's parameters, by their keys without its path."""
    if call.block is None:
        assert not isinstance(call, BlockCall)
        return dict(call.operation.weights)
    return {key.removeprefix(call.block.prefix): shape for key, shape in weights_in(call.block).items()}


def own_buffers(call: Call) -> list[str]:
    """The keys of the running state in a call's modules, without its path."""
    if call.block is None:
        assert not isinstance(call, BlockCall)
        return [key for key in call.operation.buffers if key]
    layers = layers_in(call.block, repeats=False)
    keys = [f"{path}.{key}" for path, layer in layers for key in layer.buffers if key]
    return [key.removeprefix(call.block.prefix) for key in keys]


def producers(block: Block) -> dict[Value, Call]:
    """The call that gives each value of a block. Parameters have none."""
    return {value: call for call in calls_in(block.body) for value in call.outputs}


def crossings(block: Block) -> dict[Value, Value]:
    """For each value that has just crossed into or out of a block, the value on the other side."""
    found: dict[Value, Value] = {}
    for call in walk(block):
        if isinstance(call, BlockCall):
            found.update(zip(call.block.parameters, call.inputs, strict=True))
            found.update(zip(call.outputs, call.block.results, strict=True))
    return found


def original(value: Value, crossings: Mapping[Value, Value]) -> Value:
    """The input, or the result of an operator, that a value is on the other side of any blocks' edges."""
    while value in crossings:
        value = crossings[value]
    return value
