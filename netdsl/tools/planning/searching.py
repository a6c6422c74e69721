"""`plan`: tries the layouts, and where none fits, what else would."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from functools import cache, partial
from math import isqrt
from typing import NamedTuple, Unpack

from netdsl.analysis.costs import unknown_notes
from netdsl.analysis.layouts import PRECISIONS, Layout
from netdsl.analysis.memory import Training
from netdsl.analysis.recomputing import read_bytes
from netdsl.api import LoadOptions
from netdsl.diagnostics.error import CheckError
from netdsl.diagnostics.wording import listing
from netdsl.ir.graph import Graph
from netdsl.ir.walking import layers_in
from netdsl.tools.planning.estimates import Estimator
from netdsl.tools.planning.report import Plan
from netdsl.tools.planning.stages import Stages
from netdsl.tools.sizing.profiling import check_training, inputs_for_loss
from netdsl.tools.sizing.quantities import bytes_text
from netdsl.tools.sizing.variants import Model, Template, template_of
from netdsl.tools.usage import UsageError, called_with

DEVICES_PER_NODE = 8
MOST_DEVICES, MOST_EXAMPLES = 2**17, 2**30


class Request(NamedTuple):
    devices: int
    memory: int
    per_node: int
    tensor: int | None
    precision: str | None
    serve: bool
    lora: int | None
    training: Training
    given: tuple[str, ...] | None


def plan(
    model: Model | Template,
    *,
    devices: int,
    memory: int | str,
    devices_per_node: int = DEVICES_PER_NODE,
    tensor: int | None = None,
    precision: str | None = None,
    optimizer: str = "adam",
    optimizer_dtype: str | None = None,
    lora: int | None = None,
    freeze: Iterable[str] = (),
    optimize: bool = False,
    serve: bool = False,
    given: Iterable[str] | None = None,
    **options: Unpack[LoadOptions],
) -> Plan:
    """The layouts of a network or a `.net` file that fit `devices` with `memory` each, best first.

    `dims` fixes every free dimension, and its batch is that of all devices together. `tensor` allows only
    that tensor size. `lora` is the rank of adapters, which alone are trained. By default the optional inputs
    that are `given` are those for the program's loss. The other keywords are those of `profile` and `load`.
    """
    counts = {"devices": devices, "devices_per_node": devices_per_node, "tensor": tensor, "lora": lora}
    for name, value in counts.items():
        is_left_out = value is None and name in ("tensor", "lora")
        if not is_left_out and (type(value) is not int or not 1 <= value <= MOST_DEVICES):
            raise UsageError(f"{name} must be an int from 1 to {MOST_DEVICES:,}, not {value!r}")
    if tensor and devices % tensor:
        raise UsageError(f"a tensor size of {tensor} does not divide {devices} devices")
    if precision not in (None, *PRECISIONS):
        raise UsageError(f"precision is {listing(PRECISIONS, 'or')}, not {precision!r}")
    if serve and (precision or lora):
        raise UsageError("precision and lora are for training; for serving, give the weights' dtype")
    training = Training(optimize, None, optimizer, optimizer_dtype, _names(freeze))
    inputs = None if given is None else _names(given)
    request = Request(
        devices, _read_memory(memory), devices_per_node, tensor, precision, serve, lora, training, inputs
    )
    template = model if isinstance(model, Template) else template_of(model, **options)
    search = Search(template, request)
    splits, batch = search.stages.splits, search.batch
    refused = {size: found for size in search.tensor_sizes(devices) if (found := splits.refusal(size))}
    if tensor in refused:
        raise CheckError([refused[tensor]])
    layouts = sorted(
        search.fitting(devices, batch), key=lambda each: (each.seconds, each.accumulate, each.bytes)
    )
    advice = [] if layouts else list(_advice(search))
    return Plan(search.network, devices, request.memory, serve, layouts, refused, advice, search.notes())


def _names(names: Iterable[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def _read_memory(memory: int | str) -> int:
    """An int is bytes, unless it is so small that it must mean gigabytes."""
    has_unit = memory >= 2**12 if type(memory) is int else str(memory).strip()[-1:].isalpha()
    try:
        size = read_bytes(memory)
    except ValueError:
        size = 0
    if not (has_unit and size):
        raise UsageError(
            f"the memory of a device needs a size with a unit, like 80GiB or 40GB, not {memory!r}"
        )
    return size


def _divisors(number: int) -> list[int]:
    low = [each for each in range(1, isqrt(number) + 1) if number % each == 0]
    return sorted({*low, *(number // each for each in low)})


class Search:
    """For one setting of the dimensions other than the batch."""

    def __init__(self, template: Template, request: Request) -> None:
        self.template, self.request, dims = template, request, template.options.dims
        self.batch_name = "B" if "B" in dims else next(iter(template.free_dimensions()), "B")
        others = {name: size for name, size in dims.items() if name != self.batch_name}
        unbatched = template._replace(options=template.options._replace(dims=others))
        self.network = unbatched.network()
        whole = self.network.graph
        if missing := [name for name in whole.free if name not in dims]:
            flags = " ".join(f"--dim {name}=..." for name in missing)
            raise UsageError(f"a plan needs the size of {listing(missing)}: give {flags}")
        if [str(size) for value in whole.inputs.values() for size in value.shape][:1] != [self.batch_name]:
            raise UsageError("a plan needs a batch that is a free dimension, such as B in `input x: [B, 8]`")
        self.batch = dims[self.batch_name]
        if type(self.batch) is not int or not 1 <= self.batch <= MOST_EXAMPLES:
            raise UsageError(f"the batch must be an int from 1 to {MOST_EXAMPLES:,}, not {self.batch!r}")
        check_training(request.training, whole)
        usual = () if request.serve else inputs_for_loss(whole)
        self.given = usual if request.given is None else request.given
        running = self._running_graph(unbatched)
        self._stages = cache(partial(Stages, whole, running, request.training, request.lora))
        self.stages = self._stages(False)
        if request.lora and not self.stages.splits.layers:
            raise UsageError("lora adapts attention and feed-forward blocks, and this network has none")
        self._estimator = cache(self._estimator_for)

    def _estimator_for(self, tensor: int, batch: int) -> Estimator:
        request = self.request
        stages = self._stages(request.training.optimize and tensor == 1 and not request.serve)
        return Estimator(stages, request.training, request.per_node, tensor, batch)

    def _running_graph(self, template: Template) -> Graph:
        if self.request.precision and set(self.given) <= set(self.network.graph.optional):
            options = template.options._replace(dtype=self.request.precision, given=self.given)
            return template._replace(options=options).network().graph
        return called_with(self.network, self.given).graph

    def tensor_sizes(self, devices: int) -> list[int]:
        return [size for size in _divisors(devices) if self.request.tensor in (None, size)]

    def _shapes(self, devices: int, batch: int) -> Iterator[list[Layout]]:
        """For each way to divide the devices, its micro-batches from the smallest up."""
        request, requirements = self.request, self.network.graph.requirements
        for tensor in self.tensor_sizes(devices):
            data = devices // tensor
            if batch % data or self.stages.splits.refusal(tensor):
                continue
            sizes = [batch // data] if request.serve else _divisors(batch // data)
            sizes = [
                size for size in sizes if all(each.holds({self.batch_name: size}) for each in requirements)
            ]
            in_node = max(1, request.per_node // tensor)
            for shards in [1] if request.serve else sorted({1, data, in_node if data % in_node == 0 else 1}):
                layout = Layout(data, tensor, shards, 0, request.precision, request.serve)
                yield [layout._replace(micro_batch=size, accumulate=batch // data // size) for size in sizes]

    def fitting(self, devices: int, batch: int) -> Iterator[Layout]:
        """Each with the fewest recomputed blocks that fit."""
        for layouts in self._shapes(devices, batch):
            for layout in layouts:
                if fitted := self._fitted(layout):
                    yield fitted
                elif layout.micro_batch * 2 < batch // layout.data:
                    break  # Only the largest, which keeps no gradients from an earlier call, may need less.

    def _fitted(self, layout: Layout) -> Layout | None:
        estimator = self._estimator(layout.tensor, layout.micro_batch)
        most = 0 if layout.serve else len(self.stages.blocks)

        def fits(recompute: int) -> bool:
            return sum(estimator.parts(layout._replace(recompute=recompute)).values()) <= self.request.memory

        if not fits(most):
            return None
        fewest = 0 if fits(0) else bisect_left(range(most), True, key=fits)
        return estimator.completed(layout._replace(recompute=fewest))

    def fits(self, devices: int, batch: int) -> bool:
        return any(self.fitting(devices, batch))

    def smallest(self) -> Layout | None:
        most = 0 if self.request.serve else len(self.stages.blocks)
        layouts = [
            x._replace(recompute=most)
            for row in self._shapes(self.request.devices, self.batch)
            for x in row[:1]
        ]
        completed = [self._estimator(each.tensor, each.micro_batch).completed(each) for each in layouts]
        return min(completed, key=lambda layout: layout.bytes, default=None)

    def notes(self) -> list[str]:
        notes = [f"The call is given {listing([f'`{name}`' for name in self.given])}."] if self.given else []
        if not self.request.serve and (mixing := _mixing_layer(self.stages.graph)):
            notes.append(f"`{mixing}` works across examples, and sees only those of one micro-batch.")
        return notes + unknown_notes(self.stages.unknown())


def _mixing_layer(graph: Graph) -> str | None:
    """The first whose result depends on how the batch is divided. A mean over examples does not."""
    for path, layer in layers_in(graph.root, repeats=False):
        crosses = layer.args.crosses_batch and any(type.shape for type in layer.result_types)
        if crosses or layer.operator.name == "batch_norm":
            return path
    return None


def _advice(search: Search) -> Iterator[str]:
    batch, name = search.batch, search.batch_name
    if smallest := search.smallest():
        shape = f"data={smallest.data} and tensor={smallest.tensor}"
        yield f"The smallest layout, with {shape}, needs {bytes_text(smallest.bytes)}."
    else:
        yield f"{name}={batch} does not divide over the devices in any layout that the shapes allow."
    found = list(_other_counts(search))
    for dim, size in search.template.options.dims.items():
        if smallest and dim != name and (shorter := _shorter(search, dim, size)):
            found.append(f"{dim}={shorter} would fit.")
    yield from found or ["Neither more devices nor a smaller batch or length alone would fit."]


def _other_counts(search: Search) -> Iterator[str]:
    devices, batch, name = search.request.devices, search.batch, search.batch_name

    # One example for each group of devices is the least that any batch needs.
    def batches(count: int) -> list[int]:
        least = [count // tensor for tensor in search.tensor_sizes(count)]
        return sorted({*least, *(batch >> shift for shift in range(1, batch.bit_length()))})

    fitting = [size for size in batches(devices) if search.fits(devices, size)]
    if fitting:
        yield f"{name}={min(fitting, key=lambda size: max(size / batch, batch / size))} would fit."
    for count in (devices << shift for shift in range(1, (MOST_DEVICES // devices).bit_length())):
        if search.fits(count, batch):
            yield f"{count:,} devices would fit."
            return
        if not fitting and (size := next((x for x in batches(count) if search.fits(count, x)), None)):
            yield f"{count:,} devices with {name}={size} would fit."
            return


def _shorter(search: Search, dim: str, size: int) -> int | None:
    """The largest of its halves that fits."""
    for shorter in (size >> shift for shift in range(1, size.bit_length())):
        try:
            other = Search(search.template.setting({}, {dim: shorter}), search.request)
        except CheckError:
            continue
        if other.fits(search.request.devices, search.batch):
            return shorter
        if (smallest := other.smallest()) and _fixed_bytes(smallest) > search.request.memory:
            break
    return None


def _fixed_bytes(layout: Layout) -> int:
    return layout.bytes - layout.parts["activations"] - layout.parts.get("kv_cache", 0)
