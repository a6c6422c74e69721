"""The `transformers` class that a model stands for, and how the model departs from it."""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from functools import cached_property
from typing import Any

import accelerate  # type: ignore[import-untyped]
import torch
import transformers
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion

from netdsl.api import check_source, make_options
from netdsl.checkpoints.choosing import Choices, Contents, nearest_fit
from netdsl.checkpoints.config_check import config_differences
from netdsl.checkpoints.config_families import shipped_file
from netdsl.checkpoints.config_writing import config_of
from netdsl.checkpoints.errors import misfit
from netdsl.checkpoints.fit import Fit
from netdsl.checkpoints.headers import Stored
from netdsl.checkpoints.layers import flatten
from netdsl.checkpoints.program_check import (
    TRAINING_ATTRIBUTES,
    dropout_in,
    formulas_in,
    padding_in,
    program_differences,
)
from netdsl.diagnostics.error import CheckError
from netdsl.diagnostics.wording import listing
from netdsl.ir.graph import Graph
from netdsl.runtime.origin import origin_of, unwrapped
from netdsl.runtime.saving.changes import changes_of, current_dtype
from netdsl.syntax.reading import read_file


class Counterpart:
    """Raises `ValueError` if no class is known. Whether the model computes the same is in `differences`."""

    def __init__(self, model: nn.Module) -> None:
        self.origin, self.model = origin_of(model), unwrapped(model)
        self.graph = self.origin.network.graph
        if not (self.graph.config or self.origin.pretrained):
            raise ValueError(
                "no class of `transformers` is known for this model: its file has no `config` declaration, "
                "and its weights came with no config.json"
            )
        self.dtype = current_dtype(self.model) or self.graph.dtype
        base = self.origin.pretrained.config if self.origin.pretrained else {}
        #: The contents of its config.json.
        self.config = config_of(self.graph, base) if self.graph.config else deepcopy(dict(base))
        # The repository's own code does not come along.
        for key in ("_name_or_path", "auto_map"):
            self.config.pop(key, None)
        self.config |= {"dtype": self.dtype, "torch_dtype": self.dtype}
        self.kind = self._class()
        self.name: str = self.kind.__name__
        self.config["architectures"] = [self.name]
        self._match()
        if self._has_undone_a_tie():
            self.config["tie_word_embeddings"] = False
            self._match()

    def _class(self) -> Any:
        """An old config may name a class that has been renamed since."""
        names = [*(self.config.get("architectures") or ())]
        names += config_of(self.graph).get("architectures", ()) if self.graph.config else ()
        for entry in self.graph.config:
            # One file may serve several families, each with classes of its own.
            if entry.key == "architectures":
                names += [theirs for theirs, ours in entry.choices if (ours,) == entry.values]
        found: list[Any] = [getattr(transformers, str(name), None) for name in names]
        if kinds := [kind for kind in found if transformers.PreTrainedModel in getattr(kind, "__mro__", ())]:
            return min(kinds, key=lambda kind: kind.config_class.model_type != self.config.get("model_type"))
        raise ValueError(f"`transformers` has no class for the config's architectures, {names}")

    def _match(self) -> None:
        #: An instance whose parameters are on the meta device.
        self.skeleton = self.new_skeleton()
        #: How the keys of its state dict meet the network.
        self.fit = self.fit_of(self.graph, self.skeleton.state_dict())

    def new_skeleton(self) -> Any:
        settings = {key: value for key, value in deepcopy(self.config).items() if key != "torch_dtype"}
        try:
            with accelerate.init_empty_weights(include_buffers=False), torch.random.fork_rng(devices=[]):
                return self.kind(self.kind.config_class.from_dict(settings))
        except Exception as error:
            # Each class checks its config in its own way.
            raise ValueError(f"`{self.name}` refuses this model's config: {error}") from error

    def fit_of(self, graph: Graph, tensors: Mapping[str, Tensor]) -> Fit:
        stored = {key: Stored(tuple(tensor.shape), "float32") for key, tensor in tensors.items()}
        return nearest_fit(graph, Contents(self.name, stored, {}, {}), Choices())

    def _has_undone_a_tie(self) -> bool:
        """As merging an adapter into the head does."""
        ours, keys = self.model.state_dict(), {each.source: each.key for each in self.fit.transfers}
        pairs = [
            (ours.get(keys.get(key, "")), ours.get(keys.get(owner, "")))
            for key, owner in self.skeleton.all_tied_weights_keys.items()
        ]
        return any(a is not None and b is not None and a.data_ptr() != b.data_ptr() for a, b in pairs)

    def untied_tensors(self) -> dict[str, Tensor]:
        """The class's state dict without values, in which tied weights stand once."""
        tied = self.skeleton.all_tied_weights_keys
        return {key: t.to("meta") for key, t in self.skeleton.state_dict().items() if key not in tied}

    def fit_on_disk(self) -> Fit:
        """In the keys of published checkpoints, which other programs read too."""
        tensors = self.untied_tensors()
        fit = self.fit_of(self.graph, revert_weight_conversion(self.skeleton, tensors))
        return (
            self.fit_of(self.graph, tensors) if fit.unexpected or fit.misshapen or fit.refused_rules else fit
        )

    @cached_property
    def reference(self) -> Graph | None:
        """The shipped network that computes what the class does."""
        file = shipped_file(self.config)
        try:
            return check_source(read_file(file), make_options(config=self.config)).graph if file else None
        except CheckError:
            return None

    def differences(self) -> list[str]:
        """As far as keys, settings and programs show. With no `reference`, only running both shows more."""
        try:
            changes = changes_of(self.model, self.origin, self.dtype)
        except ValueError as error:
            return [str(error).partition(", so ")[0]]
        found = [
            f"`{key}` was set to {value} after it was built"
            for key, value in changes.settings.items()
            if key.rpartition(".")[2] not in TRAINING_ATTRIBUTES
        ]
        fit = self.fit
        if fit.missing:
            found.append(f"it has no place for {_layers(fit.missing)}")
        if fit.unexpected:
            found.append(f"the model lacks its {_layers(list(fit.unexpected.values()))}")
        if fit.faults and not (fit.missing or fit.unexpected):
            found += [each.message for each in misfit(fit, self.name)]
        return found + list(dict.fromkeys(self._other_functions())) if self.reference else found

    def trains_alike(self) -> bool:
        """Whether the class also has the program's loss, dropout and padding, if it has any."""
        has_loss = "labels" in self.graph.inputs
        if not self.reference:
            return not has_loss
        ours, theirs = flatten(self.graph), flatten(self.reference)
        if has_loss and formulas_in(ours) != formulas_in(theirs):
            return False
        return dropout_in(ours) in ([], dropout_in(theirs)) and padding_in(ours) <= padding_in(theirs)

    def _other_functions(self) -> Iterator[str]:
        assert self.reference
        flat, theirs = flatten(self.graph), self.fit_of(self.reference, self.skeleton.state_dict())
        ours = {(each.source, each.start): each.key for each in self.fit.transfers}
        moves = {each.key: ours.get((each.source, each.start)) for each in theirs.transfers}
        paired = Fit(self.graph, {key: Stored(theirs.shapes[key], "float32") for key in moves}, moves=moves)
        found = [*config_differences(flat, self.fit, self.config, self.name)]
        found = found or [*program_differences(flat, paired, self.reference, {}, self.name, may_go_on=False)]
        # One line stands for all the layers that differ in one way.
        yield from {(each.setting, repr(each.found)): each.message for each in reversed(found)}.values()


def _layers(keys: list[str]) -> str:
    return listing(dict.fromkeys(f"`{key.rpartition('.')[0] or key}`" for key in keys), most=5)
