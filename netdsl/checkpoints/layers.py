"""A network as a flat list of its primitive layers, with the settings that decide what each computes."""

from collections.abc import Sequence
from math import log
from typing import Any, NamedTuple

from netdsl.diagnostics.source import Span
from netdsl.ir.graph import Graph, Variant
from netdsl.ir.names import state_key
from netdsl.ir.nodes import Block, BlockCall, Operation
from netdsl.ir.walking import calls_in
from netdsl.operators import traits

#: Arguments that change only how a layer starts, trains or is scheduled.
_NOT_THE_FUNCTION = (
    "dropout",
    "momentum",
    "count_batches",
    "padding_idx",
    "init_value",
    "init_alpha",
    "chunk_size",
    "policy",
    "return_logits",
)
#: The arguments that have another name in some operator.
_USUAL_NAMES = {"theta": "rope_theta", "softmax_scale": "scale"}
_USUAL_LENGTH, _LLAMA3_LENGTH = 4096, 8192

#: Where a tensor comes from: a layer's index and the number of its result, or None for a network's input.
Wire = tuple[int, int] | None
_LEFT_OUT = (-1, 0)


class Layer(NamedTuple):
    """One run of a primitive operator."""

    path: str
    operation: Operation
    inputs: tuple[Wire, ...]
    ports: tuple[str, ...]
    #: The call that the program wrote, which may be that of a composite around this layer.
    span: Span
    called: Operation

    @property
    def keys(self) -> list[str]:
        return [state_key(self.path, key) for key in (*self.operation.weights, *self.operation.buffers)]


class Flat(NamedTuple):
    layers: list[Layer]
    outputs: list[Wire]


def flatten(graph: Graph) -> Flat:
    """The first variant, and then what the others add. Inputs that may be absent are left out."""
    layers: list[Layer] = []
    earlier: dict[tuple[str, tuple[Wire, ...]], int] = {}

    def run(
        block: Block, given: Sequence[Wire], prefix: str, outer: tuple[Span, Operation] | None
    ) -> list[Wire]:
        wires = dict(zip(block.parameters, given, strict=True))
        for call in calls_in(block.body):
            inputs = tuple(wires[tensor] for tensor in call.inputs)
            if isinstance(call, BlockCall):
                results = run(call.block, inputs, prefix, outer)
            elif call.block:
                results = run(
                    call.block, inputs, f"{prefix}{call.path}.", outer or (call.span, call.operation)
                )
            else:
                pairs = zip(call.operation.ports, inputs, strict=True)
                ports = tuple([port for port, wire in pairs if wire != _LEFT_OUT])
                inputs = tuple([wire for wire in inputs if wire != _LEFT_OUT])
                index = earlier.get((prefix + call.path, inputs), len(layers))
                results = [(index, number) for number in range(len(call.outputs))]
                if index == len(layers):
                    written = outer or (call.span, call.operation)
                    layers.append(Layer(prefix + call.path, call.operation, inputs, ports, *written))
            wires.update(zip(call.outputs, results, strict=True))
        return [wires[tensor] for tensor in block.results]

    outputs = []
    for given, variant in graph.variants or [Variant({}, graph)]:
        earlier = {(layer.path, layer.inputs): index for index, layer in enumerate(layers)}
        wires = [
            _LEFT_OUT if name in graph.optional and not given.get(name) else None for name in graph.inputs
        ]
        outputs.append(run(variant.root, wires, "", None))
    return Flat(layers, outputs[0])


def settings_of(operation: Operation) -> dict[str, Any]:
    """Its arguments, with one name and one value for what can be written in several ways."""
    operator, args = operation.operator, operation.args
    settings = {
        _USUAL_NAMES.get(name, name): value
        for name, value in traits.settings(operator, args).items()
        if name not in _NOT_THE_FUNCTION
    }
    if callable(activation := getattr(operator, "activation", None)):
        settings["activation"] = activation(args)
        settings.pop("approximate", None)
    if settings.get("head_dim") and "scale" in settings:
        settings["scale"] = settings["scale"] or settings["head_dim"] ** -0.5
    if settings.get("rope") is False:
        return {name: value for name, value in settings.items() if not name.startswith("rope_")}
    if "rope_dim" in settings:
        settings["rope_dim"] = vars(args).get("rotated", settings["rope_dim"])
    if settings.get("rope_scaling") == "llama3":
        settings["rope_original_length"] = settings["rope_original_length"] or _LLAMA3_LENGTH
    if settings.get("rope_scaling") in ("yarn", "longrope", "dynamic"):
        settings["rope_original_length"] = settings["rope_original_length"] or _USUAL_LENGTH
    if settings.get("rope_scaling") == "yarn":
        mscales = settings.get("rope_mscale"), settings.get("rope_mscale_all_dim")
        settings["rope_attention_factor"] = settings["rope_attention_factor"] or yarn_gain(
            settings["rope_scale"], *mscales
        )
        # Besides that factor, these decide only the default scale of latent attention.
        if "kv_lora_rank" not in settings or settings["scale"]:
            settings = {name: value for name, value in settings.items() if "mscale" not in name}
    return settings


def yarn_gain(factor: float, mscale: float | None, all_dims: float | None) -> float:
    """What YaRN multiplies the rotated features by."""
    stretch = 0.1 * log(max(factor, 1))
    return (mscale * stretch + 1) / (all_dims * stretch + 1) if mscale and all_dims else stretch + 1


def argument_name(operation: Operation, setting: str) -> str | None:
    """The operator's own name for a setting, if it takes one."""
    return next(
        (name for name in operation.operator.by_name if _USUAL_NAMES.get(name, name) == setting), None
    )
