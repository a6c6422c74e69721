"""The checked network, as users hold it."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypedDict, Unpack, overload

from netdsl.analysis.variants import all_outputs
from netdsl.diagnostics.diagnostic import Diagnostic
from netdsl.diagnostics.error import CheckError
from netdsl.diagnostics.render import plain
from netdsl.diagnostics.wording import listing
from netdsl.evaluator.check import check
from netdsl.evaluator.options import Options
from netdsl.evaluator.program import Outcome
from netdsl.ir.nodes import Value
from netdsl.pickling import revive
from netdsl.reports.table import requirement_texts, shape_json, table, table_json

if TYPE_CHECKING:
    import torch

    from netdsl.checkpoints.choosing import Choices, Contents
    from netdsl.runtime.building.models import Device
    from netdsl.runtime.decoding.interface import GeneratingModel
    from netdsl.runtime.weights.reading import WeightSource


class TensorSpec(NamedTuple):
    """An input or an output. A size is an int, or the text of a formula of free dimensions."""

    shape: tuple[int | str, ...]
    dtype: str


class _BuildOptions(TypedDict, total=False):
    weights: "WeightSource | None"
    skip: Iterable[str]
    resize: Iterable[str]
    may_differ: Iterable[str]
    mapping: str | None
    device: "Device"
    modules: "Mapping[str, torch.nn.Module] | None"
    optimize: bool
    memory_budget: int | str | None


class Network:
    """A program that passed its check, from `netdsl.load` or `netdsl.loads`. It prints as its table."""

    def __init__(self, outcome: Outcome, options: Options) -> None:
        if not outcome.ok:
            raise CheckError(outcome.diagnostics)
        self.graph = outcome.graph
        self.options = options._replace(params={**self.graph.configured, **options.params}, config=None)
        #: The warnings.
        self.diagnostics: tuple[Diagnostic, ...] = tuple(outcome.diagnostics)

    @property
    def parameter_count(self) -> int:
        """Tied and shared weights count once."""
        return self.graph.parameter_count

    @property
    def requires(self) -> list[str]:
        """The conditions on free dimensions, such as `T <= 1024`."""
        return requirement_texts(self.graph)

    @property
    def inputs(self) -> dict[str, TensorSpec]:
        """In the order of `forward`'s arguments."""
        return _specs(self.graph.inputs)

    @property
    def optional(self) -> list[str]:
        """The inputs that may be left out."""
        return list(self.graph.optional)

    @property
    def outputs(self) -> dict[str, TensorSpec]:
        """All that it gives for any of its optional inputs."""
        return _specs(all_outputs(self.graph))

    @property
    def params(self) -> dict[str, Any]:
        """The value that each `param` took."""
        return dict(self.graph.params)

    @cached_property
    def source(self) -> str:
        """A program for this network that needs no options or other files: its own text, if that will do."""
        options = self.options
        shapes = options.input_shapes or options.output_shapes
        if not (self.graph.imports or shapes or options.params or options.dims or options.dtype):
            return self.graph.source.text
        from netdsl.printer.program import print_net

        return print_net(self.graph)

    def table(self, *, expand: bool = False) -> str:
        """What `netdsl check` prints. `expand` unfolds repeats."""
        return plain(table(self.graph, expand))

    def to_json(self, *, expand: bool = False) -> dict[str, Any]:
        """What `netdsl check --format json` prints."""
        diagnostics = [diagnostic.to_json() for diagnostic in self.diagnostics]
        return {
            "file": self.graph.source.name,
            "ok": True,
            **table_json(self.graph, expand),
            "diagnostics": diagnostics,
        }

    def to_python(self, *, class_name: str = "Model", generate: bool = False, optimize: bool = False) -> str:
        """The standalone file that `netdsl build` writes."""
        from netdsl.codegen.module import python_source

        return python_source(self.graph, self.options, class_name, generate=generate, optimize=optimize)

    @overload
    def build(self, *, generate: Literal[True], **options: Unpack[_BuildOptions]) -> "GeneratingModel": ...

    @overload
    def build(self, *, generate: bool = False, **options: Unpack[_BuildOptions]) -> "torch.nn.Module": ...

    def build(
        self,
        *,
        weights: "WeightSource | None" = None,
        skip: Iterable[str] = (),
        resize: Iterable[str] = (),
        may_differ: Iterable[str] = (),
        mapping: str | None = None,
        device: "Device" = None,
        modules: "Mapping[str, torch.nn.Module] | None" = None,
        generate: bool = False,
        optimize: bool = False,
        memory_budget: int | str | None = None,
    ) -> "torch.nn.Module":
        """Loads the text of `to_python` and makes its model, in training mode.

        `weights` is a safetensors file, a folder of shards, a `.pt` file, a Hugging Face repository's name,
        a state dict or a module. A misfit raises `CheckError`. `skip` names what is not to be loaded,
        `resize` what is to be adapted to the network's shapes,
        and `may_differ` the settings or layers that need not be as its config or program has them.
        `mapping` names the `weights` declaration to use, or is "own" for none.
        `modules` has a torch module for each `extern`, which is tried against its declaration.
        With `optimize`, blocks are recomputed so that a call saves at most `memory_budget`, such as "2GiB".
        """
        from netdsl.checkpoints.choosing import Choices
        from netdsl.runtime.building.models import build
        from netdsl.runtime.origin import Origin

        origin = Origin(self, generate=generate, optimize=optimize)
        if memory_budget is not None:
            from netdsl.analysis.recomputing import read_bytes

            if not optimize:
                raise ValueError("memory_budget= needs optimize=True")
            origin.memory_budget = read_bytes(memory_budget)
        return build(origin, device, weights, Choices.of(skip, may_differ, mapping, resize), modules)

    def for_checkpoint(self, contents: "Contents", choices: "Choices") -> "Network":
        """This program with the params that a checkpoint's config sets."""
        from netdsl.checkpoints.config_following import follow_config

        followed = follow_config(self.graph, self.options, contents, choices)
        return Network(*followed) if followed else self

    def variant(self, given: Iterable[str] = ()) -> "Network":
        """What runs with these optional inputs and no others, as a network in which all are required."""
        graph, names = self.graph, (given,) if isinstance(given, str) else tuple(given)
        if unknown := [name for name in names if name not in graph.optional]:
            has = f"its optional inputs are {listing(graph.optional)}" if graph.optional else "it has none"
            raise ValueError(f"the network has no optional input {unknown[0]!r}: {has}")
        if not graph.optional:
            return self
        options = self.options._replace(given=names, read=lambda path, _: graph.imports[path])
        return Network(check(graph.source, options, advise=False), options)

    def _repr_html_(self) -> str:
        from netdsl.reports.html import html_table

        return html_table(self.graph)

    def __str__(self) -> str:
        return self.table()

    __repr__ = __str__

    def __reduce__(self) -> tuple[Any, ...]:
        from netdsl.checkpoints.recipe import record_of

        return revive, ("network", *record_of(self.graph, self.options))

    def __deepcopy__(self, memo: object) -> "Network":
        return self


def from_record(recipe: dict[str, Any], plugin_names: list[str], plugin_files: list[str]) -> Network:
    from pkgutil import resolve_name

    from netdsl.checkpoints.recipe import Recipe

    return Network(*Recipe(**recipe).check([*map(resolve_name, plugin_names), *plugin_files]))


def failure_json(file: str, diagnostics: Iterable[Diagnostic]) -> dict[str, Any]:
    """The counterpart of `Network.to_json` for a program that gave no network."""
    nothing: dict[str, Any] = {"parameters": None, "requires": [], "layers": [], "inputs": {}, "outputs": {}}
    name = "<stdin>" if file == "-" else file
    return {"file": name, "ok": False, **nothing, "diagnostics": [found.to_json() for found in diagnostics]}


def _specs(tensors: Mapping[str, Value]) -> dict[str, TensorSpec]:
    return {name: TensorSpec(tuple(shape_json(t.shape)), t.type.dtype) for name, t in tensors.items()}
