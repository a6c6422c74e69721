"""Chooses, call by call, between an optimised model's own `forward` and the program that skips work."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cached_property, lru_cache, wraps
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from netdsl.analysis.costs import total
from netdsl.analysis.live_positions import Live, Positions
from netdsl.analysis.packing import plan_packing
from netdsl.diagnostics.error import CheckError
from netdsl.ir.graph import Graph
from netdsl.operators import traits
from netdsl.runtime.origin import Origin, own_origin
from netdsl.runtime.training.as_built import is_as_built
from netdsl.runtime.training.budget import Budget, recomputing
from netdsl.runtime.training.program import Program, Run
from netdsl.shapes.dims import Dim, evaluate, product
from netdsl.shapes.recovery import recover_sizes

#: Runs the text of a module, and keeps it registered while the second argument lives.
Load: TypeAlias = Callable[[str, object], Any]
#: With fewer multiply-adds, finding the live positions takes longer than skipping the others saves.
FEWEST_MACS = 2**21
#: What running one layer packed costs beside running it plainly, in multiply-adds.
MACS_PER_STEP = 2**18
_MOST_WHOLE_SCORES = 2**20
_KNOWN_SHAPES = 256


def speed_up_training(generated: ModuleType, text: str, load: Load) -> None:
    """Gives the model class of a file that was built with `--optimize` a `forward` that chooses."""
    if "--optimize" not in (generated.__doc__ or "") or "Model" not in vars(generated):
        return
    plain = generated.Model.forward

    @wraps(plain)
    def forward(self: nn.Module, *args: Any, **keywords: Any) -> Any:
        if torch.compiler.is_compiling() or (origin := own_origin(self)) is None:
            return plain(self, *args, **keywords)
        if origin.training is None:
            origin.training = Variants(origin, generated, text, load)
        if origin.training.is_idle:
            return plain(self, *args, **keywords)
        return origin.training.call(self, plain, args, keywords)

    generated.Model.forward = forward


class Variants:
    """What is worked out once for a built model and its copies."""

    def __init__(self, origin: Origin, generated: ModuleType, text: str, load: Load) -> None:
        self.origin, self.generated, self.text, self.load = origin, generated, text, load
        self._known: dict[tuple[str, ...], Variant] = {}
        try:
            self.graph = origin.network.graph
        except (CheckError, ImportError, OSError):  # A pickle runs even where its program cannot be checked.
            self.is_idle = True
            return
        graphs = self.graph.graphs
        has_use = origin.memory_budget is not None or any(plan_packing(each).saves_work for each in graphs)
        # A pickle may hold the code of another release.
        self.is_idle = not has_use or origin.python_text() != text

    def call(self, model: nn.Module, plain: Callable[..., Any], args: Any, keywords: Any) -> Any:
        inputs = self._bind(args, keywords)
        if inputs is None:
            return plain(model, *args, **keywords)
        given = tuple([name for name in self.graph.optional if name in inputs])
        if given not in self._known:
            self._known[given] = Variant(self.origin.network.variant(given).graph, self)
        variant, limit = self._known[given], self.origin.memory_budget
        if limit is None and not variant.saves_work:
            return plain(model, *args, **keywords)
        self.generated.check_inputs(*map(inputs.get, self.graph.inputs))
        work = variant.work(*[inputs[name].shape for name in variant.graph.inputs])
        run = variant.start(model, inputs, work)
        if limit is None or not torch.is_grad_enabled():
            return run.outputs() if run else plain(model, *args, **keywords)
        device, shares = next(iter(inputs.values())).device, run.shares() if run else None
        blocks = variant.budget.blocks_to_recompute(limit, model, work.sizes, device, shares)
        if run:
            return run.outputs(set(blocks))
        with recomputing(model, blocks):
            return plain(model, *args, **keywords)

    def _bind(self, args: Any, keywords: Any) -> dict[str, Tensor] | None:
        """None for a wrong call, and for a tracer, a function transform or forward-mode differentiation."""
        names = self.generated.check_inputs.__code__.co_varnames[: len(self.graph.inputs)]
        bound = dict(zip(names, args, strict=False)) | keywords
        if len(bound) != len(args) + len(keywords) or not bound.keys() <= set(names):
            return None
        pairs = zip(self.graph.inputs, map(bound.get, names), strict=True)
        inputs = {name: x for name, x in pairs if x is not None or name not in self.graph.optional}
        is_real = all(type(x) is Tensor and not x.is_meta and x.numel() for x in inputs.values())
        return inputs if is_real and inputs and _is_plain_eager() else None


def _is_plain_eager() -> bool:
    is_transformed = (
        torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
    )
    is_traced = torch._C._is_tracing() or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)
    cuda: Any = torch.cuda
    is_captured = cuda.is_initialized() and cuda.is_current_stream_capturing()
    return not (is_transformed or is_traced or is_captured)


class Work(NamedTuple):
    """What follows from the shapes of a call."""

    sizes: dict[str, int]
    #: The multiply-adds of the whole call, and of the layers that could run on each set of positions alone.
    macs: int
    skippable: dict[Positions, int]
    has_large_loss: bool

    def skipped(self, share: Callable[[Positions], float]) -> float:
        return sum(count * (1 - share(live)) for live, count in self.skippable.items())


class Variant:
    """For the calls with one choice of optional inputs."""

    def __init__(self, graph: Graph, owner: Variants) -> None:
        self.graph, self.plan = graph, plan_packing(graph)
        self._model_class, self._load = owner.generated.Model, owner.load
        self.saves_work, self.work = self.plan.saves_work, lru_cache(_KNOWN_SHAPES)(self._work)
        self._readings = recover_sizes({name: value.shape for name, value in graph.inputs.items()})
        found, by_positions = self.plan.found, defaultdict[Live, list[tuple[Dim, int]]](list)
        for index, step in enumerate(found.steps):
            live = found.needed[index] if index not in self.plan.untouched else None
            by_positions[live].append((traits.macs(step.operation.operator, step.operation.args) or 0, 1))
        self._macs = {live: total(macs) for live, macs in by_positions.items()}
        self._scores = total((product(found.steps[loss].inputs[0].shape), 1) for loss in self.plan.heads)

    def _work(self, *shapes: torch.Size) -> Work:
        by_name, sizes = dict(zip(self.graph.inputs, shapes, strict=True)), dict[str, int]()
        for name, (source, axis, factor, offset) in self._readings.items():
            sizes[name] = (by_name[source][axis] - evaluate(offset, sizes)) // factor
        macs = {live: evaluate(count, sizes) for live, count in self._macs.items()}
        skippable = {live: count for live, count in macs.items() if live}
        return Work(sizes, sum(macs.values()), skippable, evaluate(self._scores, sizes) > _MOST_WHOLE_SCORES)

    def start(self, model: nn.Module, inputs: Mapping[str, Tensor], work: Work) -> Run | None:
        """None if the model's own `forward` is to run. The cheapest reasons for that come first."""
        if not self.saves_work or work.macs < FEWEST_MACS:
            return None
        program = self.program
        if program.has_early_module and not is_as_built(model, program.expected):
            return None
        run = Run(program, model, inputs, work.sizes)
        packings, enough = run.packings, min(work.macs / 8, MACS_PER_STEP * len(self.plan.found.steps))
        pays = work.has_large_loss or (
            work.skipped(packings.least_share) >= enough
            and work.skipped(lambda live: packings[live].share) >= enough
        )
        return run if pays and not run.is_empty and is_as_built(model, program.expected) else None

    @cached_property
    def program(self) -> Program:
        # Whatever is watching this call must not see the second model being made.
        with _disable_current_modes(), torch.device("meta"):
            fresh = self._model_class(*[nn.Identity() for _ in self.graph.externs])
        return Program(self.plan, fresh, self._load)

    @cached_property
    def budget(self) -> Budget:
        return Budget(self.graph, self.plan)
