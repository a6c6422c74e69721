"""Follows a forward pass layer by layer, to find which tensors are held and which are saved for backward.

Tensors are held as the generated Python holds them: a block's arguments until it returns, the result of a
statement until its variable is bound again, and a value inside an expression until it is used.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

from netdsl.analysis.liveness import liveness
from netdsl.analysis.variables import Assignment, Expression, name_parameters, schedule
from netdsl.ir.graph import Graph
from netdsl.ir.names import Namespace, state_key
from netdsl.ir.nodes import Block, BlockCall, Call, Operation, TensorType
from netdsl.operators import Memory, traits
from netdsl.operators.pattern import FLOATS
from netdsl.shapes.dims import Dim, product

ITEM_BYTES = {"bool": 1, "uint8": 1, "int8": 1, "int16": 2, "int32": 4, "int64": 8}
ITEM_BYTES |= {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}
#: A sum of byte sizes, as each size and its count. Adding formulas is slow, so it is put off.
Sizes: TypeAlias = tuple[tuple[Dim, int], ...]


class Run(NamedTuple):
    """One run of a primitive layer."""

    path: str
    operation: Operation
    #: Everything that is held at its peak, when no gradients are recorded.
    held: Sizes
    #: What it saves for backward, and no earlier layer has saved.
    saved: list[Dim]


class _Storage:
    """The memory behind a tensor and its views."""

    __slots__ = ("holders", "is_saved", "size")

    def __init__(self, size: Dim) -> None:
        self.size, self.holders, self.is_saved = size, 0, False


class _Tensor(NamedTuple):
    #: Dropout returns its input in inference and a new tensor in training, so the two can differ.
    in_inference: _Storage
    in_training: _Storage
    needs_gradient: bool


class Timeline:
    def __init__(self, graph: Graph, frozen: set[str]) -> None:
        self.runs: list[Run] = []
        #: The runs that each call of the user's program made.
        self.spans: defaultdict[Call, range] = defaultdict(lambda: range(0))
        self._frozen, self._compute_bytes = frozen, ITEM_BYTES[graph.dtype]
        self._held: Counter[Dim] = Counter()
        self._sizes: dict[TensorType, Dim] = {}
        self._memories: dict[Operation, Memory] = {}
        storages = [_Storage(self._size(tensor.type)) for tensor in graph.root.parameters]
        inputs = [_Tensor(storage, storage, False) for storage in storages]
        self._hold(inputs, 1)
        ends = {value.in_training for value in inputs + self._block(graph.root, "", inputs)}
        #: The inputs and outputs that no layer saves.
        self.ends = [storage.size for storage in ends if not storage.is_saved]

    def _size(self, type: TensorType) -> Dim:
        if type not in self._sizes:
            self._sizes[type] = product((ITEM_BYTES[type.dtype], *type.shape))
        return self._sizes[type]

    def _hold(self, values: Iterable[_Tensor], change: int) -> None:
        for storage, _, _ in values:
            was_held = storage.holders > 0
            storage.holders += change
            if was_held != (storage.holders > 0):
                self._held[storage.size] += change
                if not self._held[storage.size]:
                    del self._held[storage.size]

    def _block(self, block: Block, prefix: str, arguments: list[_Tensor]) -> list[_Tensor]:
        """Runs a block. Its results come back held once."""
        live, namespace = liveness(block), Namespace()
        parameters = name_parameters(block, namespace)
        statements, names = schedule(block, live.times, live, parameters, namespace)
        variables = dict(zip(parameters.values(), arguments, strict=True))
        self._hold(arguments, 1)
        for statement in statements:
            assert isinstance(statement, Assignment)
            values = self._evaluate(statement.value, prefix, variables)
            for name, value in zip(statement.targets, values, strict=True):
                if name in variables:
                    self._hold([variables[name]], -1)
                variables[name] = value
        results = [variables[name] for name in names]
        self._hold(results, 1)
        self._hold(variables.values(), -1)
        return results

    def _evaluate(self, expression: Expression, prefix: str, variables: dict[str, _Tensor]) -> list[_Tensor]:
        inputs, temporaries = [], []
        for operand in expression.operands:
            if isinstance(operand, str):
                inputs.append(variables[operand])
            else:
                temporaries += self._evaluate(operand, prefix, variables)
                inputs.append(temporaries[-1])
        start = len(self.runs)
        results = self._call(expression.call, prefix, inputs)
        self.spans[expression.call] = range(start, len(self.runs))
        self._hold(temporaries, -1)
        return results

    def _call(self, call: Call, prefix: str, inputs: list[_Tensor]) -> list[_Tensor]:
        if isinstance(call, BlockCall):
            return self._block(call.block, prefix, inputs)
        if call.block:
            return self._block(call.block, f"{prefix}{call.path}.", inputs)
        operation, path = call.operation, prefix + call.path
        memory = self._memory(call, operation)
        learns = any(state_key(path, key) not in self._frozen for key in operation.weights)
        gradients = sum([value.needs_gradient for value in inputs])
        is_recorded = memory.differentiable and (learns or gradients > 0)
        results = []
        for at, tensor in enumerate(call.outputs):
            fresh = _Storage(memory.stored[at] if memory.stored else self._size(tensor.type))
            in_inference = inputs[0].in_inference if memory.view else fresh
            in_training = inputs[0].in_training if memory.view is True else fresh
            results.append(_Tensor(in_inference, in_training, is_recorded and tensor.type.dtype in FLOATS))
        self._hold(results, 1)

        saved: list[Dim] = []
        if is_recorded:
            # The gradient of one factor needs the other factors, and not itself.
            factors = [value for value in inputs if learns or gradients > value.needs_gradient]
            kept = {"inputs": inputs, "factors": factors, "result": results, "both": inputs + results}
            for _, storage, _ in kept.get(memory.keeps, ()):
                saved += [] if storage.is_saved else [storage.size]
                storage.is_saved = True
            saved.append(memory.saved)
        self.runs.append(Run(path, operation, (*self._held.items(), (memory.scratch, 1)), saved))
        return results

    def _memory(self, call: Call, operation: Operation) -> Memory:
        """The operator's declaration, with its counts of elements turned into bytes."""
        if operation not in self._memories:
            # Without the trait only its inputs and results are counted, and the reports say so.
            memory = traits.memory(operation.operator, operation.args) or Memory()
            dtype = call.outputs[0].type.dtype
            item = ITEM_BYTES[dtype] if dtype in FLOATS else self._compute_bytes
            self._memories[operation] = memory._replace(
                saved=memory.saved * item + memory.saved_bytes,
                scratch=memory.scratch * item + memory.scratch_bytes,
                stored=tuple([size * item for size in memory.stored]),
            )
        return self._memories[operation]
