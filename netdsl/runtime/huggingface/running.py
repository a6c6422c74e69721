"""Runs a model's program on the arguments that `transformers` passes around."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from netdsl.analysis.causality import Proof, sequence_axis
from netdsl.checkpoints.layers import Layer, flatten, settings_of
from netdsl.ir.graph import Graph
from netdsl.runtime.origin import origin_of

IGNORED = -100
_THEIR_NAMES = {
    "keep": "attention_mask",
    "mask": "attention_mask",
    "segments": "token_type_ids",
    "target": "decoder_input_ids",
    "ids": "decoder_input_ids",
}


def their_names(graph: Graph, main: str) -> dict[str, str]:
    """The name that `transformers` has for each input. The first is its `main_input_name`."""
    first, *others = graph.inputs
    return {first: first if main in others else main} | {
        name: _THEIR_NAMES.get(name, name) for name in others
    }


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        with torch.no_grad():
            model.eval()
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode


class Rows(NamedTuple):
    """Gives each sequence of a packed or left-padded batch a row of its own, which it starts."""

    kept: Tensor
    rows: Tensor
    columns: Tensor

    @classmethod
    def of(cls, keep: Tensor | None, positions: Tensor) -> "Rows | None":
        """None if the sequences have such rows already."""
        kept = torch.ones_like(positions, dtype=torch.bool) if keep is None else keep
        columns = positions[kept]
        if torch.equal(columns, kept.nonzero()[:, 1]):
            return None
        counts_on = (columns == 0) | (columns == F.pad(columns, (1, 0), value=-1)[:-1] + 1)
        if not counts_on.all():
            raise ValueError("position_ids must count each sequence's tokens from 0")
        return cls(kept, (columns == 0).cumsum(0) - 1, columns)

    def spread(self, tensor: Tensor, filler: int = 0) -> Tensor:
        shape = int(self.rows[-1]) + 1, int(self.columns.max()) + 1, *tensor.shape[2:]
        return tensor.new_full(shape, filler).index_put((self.rows, self.columns), tensor[self.kept])

    def packed(self, tensor: Tensor) -> Tensor:
        empty = tensor.new_zeros(*self.kept.shape, *tensor.shape[2:])
        return empty.index_put((self.kept,), tensor[self.rows, self.columns])


class Call(NamedTuple):
    """The arguments of one run."""

    inputs: dict[str, Tensor]
    embeddings: Tensor | None = None
    rows: Rows | None = None


class Steps:
    """Keeps a model's cache for as long as each sequence that is asked about continues the one before."""

    def __init__(self, model: Any) -> None:
        self._model, self._cache = model, None
        self._seen: Tensor | None = None

    def last_logits(self, ids: Tensor) -> Tensor:
        if self._seen is None or not torch.equal(ids[:, :-1], self._seen):
            self._cache, new = self._model.new_cache(), ids
        else:
            new = ids[:, -1:]
        self._seen = ids
        logits: Tensor = self._model.step(new, self._cache, last_only=True)
        return logits


class _HeadReached(Exception):
    pass


class Runner:
    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.first = next(iter(self.graph.inputs))
        layers = flatten(self.graph).layers
        tables = [layer for layer in layers if layer.keys and "ids" in layer.ports]
        #: The paths of the first embedding and of the last layer, if that gives a score for each of its ids.
        self.embedding = tables[0].path if tables else None
        last = next((layer for layer in reversed(layers) if layer.keys), None)
        rows = [each.operation.weights.get("weight", (0,))[0] for each in (*tables[:1], last) if each]
        self.head = last.path if last and tables and last not in tables and rows[0] == rows[1] else None
        is_text = self.graph.inputs[self.first].type.dtype == "int64"
        has_target = "decoder_input_ids" in their_names(self.graph, "").values()
        self.is_language_model = bool(
            self.head and is_text and not has_target and _is_causal(self.graph, layers)
        )
        self.main_name = "input_ids" if is_text else "input_features" if has_target else "pixel_values"
        self.names = their_names(self.graph, self.main_name)
        self._ends_in_loss = bool(layers) and layers[-1].operation.operator.category == "losses"
        kinds = {layer.path: layer.operation.operator.name for layer in layers}
        self._routers = [f"{path}.router" for path, kind in kinds.items() if kind == "moe"]
        self.is_balanced = any(layer.operation.operator.name == "balancing_loss" for layer in layers)
        #: What wraps each run of a repeated block, and every how many blocks.
        self.checkpointing: tuple[Callable[..., Any], int] | None = None
        self.embeddings_need_grad = False
        self._facts: dict[str, bool] = {}

    @property
    def graph(self) -> Graph:
        return origin_of(self.model).network.graph

    def call(self, given: dict[str, Any]) -> Call:
        embeddings, mask, rows = given.get("inputs_embeds"), given.get("attention_mask"), None
        if embeddings is not None:
            ids = torch.zeros(embeddings.shape[:2], dtype=torch.long, device=embeddings.device)
            given = given | {"input_ids": ids}
        if self.is_language_model:
            given, rows = self._unpacked(given)
            embeddings = rows.spread(embeddings) if rows and embeddings is not None else embeddings
        inputs = {}
        for name, value in self.graph.inputs.items():
            tensor = given.get(self.names[name])
            if (tensor := given.get(name) if tensor is None else tensor) is not None:
                inputs[name] = tensor.bool() if value.type.dtype == "bool" else tensor
            elif name not in self.graph.optional and self.names[name] == "attention_mask":
                inputs[name] = torch.ones_like(inputs[self.first], dtype=torch.bool)
        reads_padding = self.main_name == "input_ids" and not self.is_language_model
        takes_mask = "attention_mask" in self.names.values()
        if reads_padding and not takes_mask and mask is not None and not mask.all():
            raise ValueError("the batch is padded, but the network has no input `keep` for its mask")
        return Call(inputs, embeddings, rows)

    def _unpacked(self, given: dict[str, Any]) -> tuple[dict[str, Any], Rows | None]:
        ids, mask, positions = (given.get(name) for name in ("input_ids", "attention_mask", "position_ids"))
        if ids is None:
            return given, None
        if mask is not None and mask.ndim != 2:
            raise ValueError(f"attention_mask must be [B, T], but it is {list(mask.shape)}")
        keep = None if mask is None else mask.bool()
        if positions is None and keep is not None and "attention_mask" not in self.names.values():
            positions = keep.cumsum(1) - 1
        if positions is None or not (rows := Rows.of(keep, positions.expand_as(ids))):
            return given, None
        spread = {"input_ids": rows.spread(ids), "attention_mask": rows.spread(rows.kept)}
        if given.get("labels") is not None:
            spread["labels"] = rows.spread(given["labels"], IGNORED)
        return given | spread, rows

    def run(self, call: Call, *, with_labels: bool = False) -> dict[str, Tensor]:
        """A single result is called `loss` if it is a scalar, and else `logits`."""
        wanted = with_labels or "labels" not in self.graph.optional
        with self._prepared(call):
            found = self.model(**{name: t for name, t in call.inputs.items() if name != "labels" or wanted})
        results = dict(found) if isinstance(found, dict) else {"logits" if found.ndim else "loss": found}
        if call.rows and "logits" in results:
            results["logits"] = call.rows.packed(results["logits"])
        return results

    @contextmanager
    def _prepared(self, call: Call) -> Iterator[None]:
        """Nothing stays on the model, so that it can still be saved."""
        with ExitStack() as stack:
            if self.embedding and (call.embeddings is not None or self.embeddings_need_grad):
                hook = partial(_embedded, call.embeddings, self.embeddings_need_grad)
                stack.enter_context(self.model.get_submodule(self.embedding).register_forward_hook(hook))
            if self.checkpointing and self.model.training and torch.is_grad_enabled():
                function, step = self.checkpointing
                for block in list(_repeated_blocks(self.model))[::step]:
                    if "forward" not in vars(block):
                        vars(block)["forward"] = partial(_checkpointed, function, block.forward)
                        stack.callback(vars(block).pop, "forward")
            yield

    def states(
        self, call: Call, cap: float | None, *, with_routers: bool
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        """What the head would be given, and each router's logits as [tokens, experts].

        The caller applies the head, and then the `cap` of the config.
        """
        found: list[Tensor] = []
        routed: list[Tensor] = []

        def keep(layer: nn.Module, inputs: object, logits: Tensor) -> None:
            routed.append(logits)

        def stop(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            found.append(inputs[0])
            raise _HeadReached

        if not self.head or not self._holds("head", lambda: self._head_is_last(_first_row(call), cap)):
            raise ValueError(
                "the caller wants to apply the model's head itself, as TRL does, but the logits are not the "
                "plain result of a last `linear`; move what follows it before it, or use `Trainer`"
            )
        with ExitStack() as stack, suppress(_HeadReached):
            stack.enter_context(self.model.get_submodule(self.head).register_forward_pre_hook(stop))
            for path in self._routers if with_routers else ():
                stack.enter_context(self.model.get_submodule(path).register_forward_hook(keep))
            self.run(call)
        if not (rows := call.rows):
            return found[0], tuple(routed)
        routed = [rows.packed(logits.view(*found[0].shape[:2], -1)).flatten(0, 1) for logits in routed]
        return rows.packed(found[0]), tuple(routed)

    def _head_is_last(self, call: Call, cap: float | None) -> bool:
        scores: list[Tensor] = []

        def widen(layer: nn.Module, inputs: object, result: Tensor) -> Tensor:
            """Small scores would hide a cap."""
            scores.append(result + torch.linspace(-50, 50, result.shape[-1]).to(result))
            return scores[-1].clone()

        with self.model.get_submodule(self.head or "").register_forward_hook(widen):
            logits = self.run(call).get("logits")
        expected = cap * torch.tanh(scores[0] / cap) if cap else scores[0]
        return len(scores) == 1 and _is_close(logits, expected)

    def usual_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """The mean, as the classes of `transformers` take it."""
        if labels.is_floating_point():
            if logits.shape[-1] == 1:
                return F.mse_loss(logits.float().view_as(labels), labels)
            return F.binary_cross_entropy_with_logits(logits.float(), labels)
        if self.is_language_model:
            labels = F.pad(labels, (0, 1), value=IGNORED)[:, 1:]
        return F.cross_entropy(logits.flatten(0, -2).float(), labels.flatten())

    def has_usual_loss(self, call: Call) -> bool:
        """Whether the program's loss is `usual_loss`, so that one run can give both logits and loss."""

        def agrees() -> bool:
            row = _first_row(call)
            loss, logits = self.run(row, with_labels=True)["loss"], self.run(row).get("logits")
            return logits is not None and _is_close(
                loss, self.usual_loss(logits, row.inputs["labels"]).to(loss)
            )

        return self._ends_in_loss and bool(self.head) and self._holds("loss", agrees)

    def _holds(self, fact: str, test: Callable[[], bool]) -> bool:
        if fact not in self._facts:
            with evaluating(self.model):
                self._facts[fact] = test()
        return self._facts[fact]


def _is_causal(graph: Graph, layers: list[Layer]) -> bool:
    if any(settings_of(layer.operation).get("causal") for layer in layers):
        return True
    return (time := sequence_axis(graph)) is not None and not Proof(graph, time).objections


def _first_row(call: Call) -> Call:
    inputs = {name: tensor[:1] for name, tensor in call.inputs.items()}
    return Call(inputs, None if call.embeddings is None else call.embeddings[:1])


def _is_close(found: Tensor | None, expected: Tensor) -> bool:
    if found is None or found.shape != expected.shape:
        return False
    return torch.allclose(found, expected.to(found), rtol=1e-5 if expected.itemsize > 2 else 2e-2, atol=1e-5)


def _embedded(
    given: Tensor | None, needs_grad: bool, layer: nn.Module, ids: object, result: Tensor
) -> Tensor:
    result = result if given is None else given
    return result.requires_grad_() if needs_grad and torch.is_grad_enabled() else result


def _repeated_blocks(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from child if isinstance(child, nn.ModuleList) else _repeated_blocks(child)


def _checkpointed(function: Callable[..., Any], forward: Callable[..., Any], *args: Any, **named: Any) -> Any:
    return function(partial(forward, **named), *args)
