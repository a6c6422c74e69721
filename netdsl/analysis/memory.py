"""Follows a forward pass layer by layer, to find which tensors are held and which are saved for backward.

Tensors are held as the generated Python holds them: a block's arguments until it returns, the result of a
statement until its variable is bound again, and a value inside an expression until it is used.
"""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable
from copy import copy
from typing import NamedTuple, TypeAlias

from netdsl.analysis.live_positions import Live, Placed
from netdsl.analysis.liveness import liveness
from netdsl.analysis.packing import Plan, chunk_rows, has_products
from netdsl.analysis.variables import Assignment, Expression, name_parameters, schedule
from netdsl.ir.graph import Graph
from netdsl.ir.names import Namespace, state_key
from netdsl.ir.nodes import Block, BlockCall, Call, Operation, TensorType
from netdsl.operators import Memory, traits
from netdsl.operators.lowering import Port
from netdsl.operators.pattern import FLOATS
from netdsl.operators.positions import Keys
from netdsl.shapes.dims import Dim, evaluate, product

ITEM_BYTES = {"bool": 1, "uint8": 1, "int8": 1, "int16": 2, "int32": 4, "int64": 8}
ITEM_BYTES |= {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}
#: A sum of byte sizes, as each size and its count. Adding formulas is slow, so it is put off.
Sizes: TypeAlias = tuple[tuple[Dim, int], ...]


class Training(NamedTuple):
    """How a network is trained."""

    optimize: bool = False
    #: The dtype of products, if the weights and the rest stay in float32.
    autocast: str | None = None
    #: One of `costs.OPTIMIZER_STATES`. Its state has the weights' dtype, as in torch, unless one is given.
    optimizer: str = "adam"
    optimizer_dtype: str | None = None
    #: Globs of the state-dict keys, or of the layers, that are frozen besides those that the program freezes.
    freeze: tuple[str, ...] = ()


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
    #: Whether autocast has made it a 16-bit tensor.
    is_cast: bool = False
    has_recipe: bool = False


class Timeline:
    """`plan` is for a call that skips positions. Those that masks and labels decide are counted as live."""

    def __init__(self, graph: Graph, frozen: Container[str], training: Training, plan: Plan | None) -> None:
        self._training, self._plan = training, plan
        #: What is saved whatever the batch: autocast's copies of weights, and a head's finished gradient.
        self.saved_like_weights: list[Dim] = []
        #: What the backward pass adds at its start: the gradients of the outputs, or those inside a loss.
        self.backward: list[Dim] = []
        steps = plan.found.steps if plan else []
        self._packed = {steps[at].path: at for at in plan.packed} if plan else {}
        chunked = (
            [(*chain, loss) for loss, chain in plan.heads.items() if _is_chunked(plan, loss)] if plan else []
        )
        #: The paths of the layers, and of their losses, that run a chunk at a time.
        self.heads = {steps[at].path for chain in chunked for at in chain}
        self.runs: list[Run] = []
        #: The runs that each call of the user's program made.
        self.spans: defaultdict[Call, range] = defaultdict(lambda: range(0))
        self._frozen, self._compute_bytes = frozen, ITEM_BYTES[graph.dtype]
        self._held: Counter[Dim] = Counter()
        self._sizes: dict[TensorType, Dim] = {}
        self._memories: dict[tuple[Operation, bool], Memory] = {}
        storages = [_Storage(self._size(tensor.type)) for tensor in graph.root.parameters]
        inputs = [_Tensor(storage, storage, False) for storage in storages]
        self._hold(inputs, 1)
        outputs = self._block(graph.root, "", inputs)
        ends = {value.in_training for value in inputs + outputs}
        self.backward += [value.in_training.size for value in outputs if value.needs_gradient]
        #: The inputs and outputs that no layer saves.
        self.ends = [storage.size for storage in ends if not storage.is_saved]

    def _size(self, type: TensorType) -> Dim:
        if type not in self._sizes:
            self._sizes[type] = product((ITEM_BYTES[type.dtype], *type.shape))
        return self._sizes[type]

    def _hold(self, values: Iterable[_Tensor], change: int) -> None:
        for storage, *_ in values:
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
        is_cast = self._is_cast(operation, inputs)
        memory = self._memory(operation, is_cast)
        learns = any(state_key(path, key) not in self._frozen for key in operation.weights)
        is_recorded = memory.differentiable and (learns or any(value.needs_gradient for value in inputs))
        has_recipe = self._training.optimize and is_recorded and memory.recipes == "gives"
        results = []
        for at, tensor in enumerate(call.outputs):
            is_float = tensor.type.dtype in FLOATS
            type = tensor.type._replace(dtype="bfloat16") if is_cast and is_float else tensor.type
            fresh = _Storage(memory.stored[at] if memory.stored else self._size(type))
            in_inference = inputs[0].in_inference if memory.view else fresh
            in_training = inputs[0].in_training if memory.view is True else fresh
            results.append(_Tensor(in_inference, in_training, is_recorded and is_float, is_cast, has_recipe))
        self._hold(results, 1)
        saved: list[Dim] = []
        if is_recorded and path in self.heads:
            saved = self._saved_by_head(operation, inputs, learns)
        elif is_recorded:
            saved = self._saved(path, operation, memory, inputs, results, learns)
        self.runs.append(Run(path, operation, (*self._held.items(), (memory.scratch, 1)), saved))
        return results

    def _saved(
        self,
        path: str,
        operation: Operation,
        memory: Memory,
        inputs: list[_Tensor],
        results: list[_Tensor],
        learns: bool,
    ) -> list[Dim]:
        gradients, optimize = sum([value.needs_gradient for value in inputs]), self._training.optimize
        takes_recipes = optimize and memory.recipes == "takes"
        own = memory.saved if learns else memory.saved - memory.for_weights
        if optimize and memory.optimized is not None:
            own = memory.optimized
        if self._plan and (index := self._packed.get(path)) is not None:
            own = own if memory.packed is None else memory.packed
            if _is_one_position(self._plan.found.needed[index]):
                if not isinstance(self._plan.found.reads[index], Keys):
                    return []
                own -= 2 * results[0].in_training.size  # The queries and what they mix.
        # The gradient of one factor needs the other factors, and not itself.
        factors = [value for value in inputs if learns or gradients > value.needs_gradient]
        kept = {"inputs": inputs, "factors": factors, "result": results, "both": inputs + results}
        casts = results[0].is_cast and has_products(operation)
        saved = [own]
        for value in kept.get(memory.keeps, ()):
            storage = value.in_training
            if takes_recipes and value.has_recipe:
                continue
            if casts and not value.is_cast:
                saved.append(storage.size // 2 * (memory.input_copies if value is inputs[0] else 1))
            elif not storage.is_saved:
                saved.append(storage.size)
                storage.is_saved = True
        if casts and gradients and not takes_recipes:
            self.saved_like_weights += [2 * product(shape) for shape in operation.weights.values()]
        self.backward.append(memory.backward)
        return saved

    def _saved_by_head(self, operation: Operation, inputs: list[_Tensor], learns: bool) -> list[Dim]:
        """The product saves its input and the gradients. All else is held for one chunk at a time."""
        if not has_products(operation):
            return []
        width, classes = operation.input_types[0].shape[-1], operation.result_types[0].shape[-1]
        weight = self._compute_bytes * width * classes if learns else 0
        rows = chunk_rows(evaluate(width, {}), evaluate(classes, {}))
        self.saved_like_weights.append(weight)
        # Under autocast, the logits and the weight's gradient are there in 16 bits too.
        held = self._compute_bytes * rows * classes + weight
        self.backward.append(held * 3 // 2 if self._training.autocast else held)
        return [2 * inputs[0].in_training.size]

    def _is_cast(self, operation: Operation, inputs: list[_Tensor]) -> bool:
        """Autocast runs products in 16 bits and losses in 32. All else takes its widest input's dtype."""
        if not self._training.autocast or operation.operator.category == "losses":
            return False
        floats = [x for x, type in zip(inputs, operation.input_types, strict=False) if type.dtype in FLOATS]
        return has_products(operation) or (bool(floats) and all(value.is_cast for value in floats))

    def _memory(self, operation: Operation, is_cast: bool) -> Memory:
        """The operator's declaration, with its counts of elements turned into bytes."""
        if (operation, is_cast) not in self._memories:
            args, dtype = operation.args, "bfloat16" if is_cast else operation.result_types[0].dtype
            if is_cast and isinstance(vars(args).get("x"), Port):
                args = copy(args)
                args.x = args.x._replace(dtype=dtype)
            # Without the trait only its inputs and results are counted, and the reports say so.
            memory = traits.memory(operation.operator, args) or Memory()
            item = ITEM_BYTES[dtype] if dtype in FLOATS else self._compute_bytes
            self._memories[operation, is_cast] = memory._replace(
                saved=memory.saved * item + memory.saved_bytes,
                scratch=memory.scratch * item + memory.scratch_bytes,
                stored=tuple([size * item for size in memory.stored]),
                for_weights=memory.for_weights * item,
                backward=memory.backward * item,
                optimized=None if memory.optimized is None else memory.optimized * item,
                packed=None if memory.packed is None else memory.packed * item,
            )
        return self._memories[operation, is_cast]


def _is_one_position(live: Live) -> bool:
    terms = live.terms if live else [None]
    return all(isinstance(term, Placed) and (term.start or 0) + 1 == (term.stop or 0) for term in terms)


def _is_chunked(plan: Plan, loss: int) -> bool:
    """With free sizes, the batch is taken to be large."""
    head = plan.found.steps[plan.heads[loss][0]]
    *rows, width = head.inputs[0].shape
    count, classes = product(rows), head.outputs[0].shape[-1]
    if not (isinstance(width, int) and isinstance(classes, int)):
        return False
    return not isinstance(count, int) or count > chunk_rows(width, classes)
