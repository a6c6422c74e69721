"""A `PreTrainedModel` that runs a model's program."""

import os
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from typing import Any, NoReturn, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast, MoeModelOutputWithPast
from transformers.utils.generic import ModelOutput

from netdsl.checkpoints.folders import CONFIG
from netdsl.files import filling_folder
from netdsl.runtime.hooks import is_customized
from netdsl.runtime.huggingface.counterpart import Counterpart
from netdsl.runtime.huggingface.folder import MODEL_FILES, WEIGHTS, write_model
from netdsl.runtime.huggingface.late_logits import LateLogits, replay_later
from netdsl.runtime.huggingface.native import differences
from netdsl.runtime.huggingface.renaming import Holder, hold_layers, their_paths
from netdsl.runtime.huggingface.running import IGNORED, Call, Runner, Steps
from netdsl.runtime.origin import origin_of
from netdsl.runtime.saving.model_file import save

_UNSUPPORTED = (
    "past_key_values",
    "output_hidden_states",
    "output_attentions",
    "shift_labels",
    "start_positions",
)
_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


class NetworkConfig(PreTrainedConfig):  # type: ignore[no-untyped-call]
    """For a network that is like no class of `transformers`."""

    model_type = "netdsl"
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    pad_token_id: int | None = None


class _Backbone(Holder):
    """All but the head. TRL runs this, and applies the head in pieces."""

    def __init__(self, runner: Runner, config: Any) -> None:
        super().__init__()
        self.runner, self.config = runner, config

    def forward(
        self, input_ids: Tensor | None = None, attention_mask: Tensor | None = None, **given: Any
    ) -> Any:
        is_known = hasattr(self.config, "output_router_logits")
        if self.runner.is_balanced and self.runner.model.training and not is_known:
            raise ValueError(
                "TRL takes the loss itself, and would leave out the program's `balancing_loss`, as the "
                "config is not that of a mixture of experts; use `Trainer`, or take it out of the program"
            )
        call = self.runner.call(given | {"input_ids": input_ids, "attention_mask": attention_mask})
        cap = getattr(self.config, "final_logit_softcapping", None)
        wants_routers = given.get("output_router_logits")
        if wants_routers is None:
            wants_routers = is_known and self.config.output_router_logits
        found: Any = self.runner.states(call, cap, with_routers=wants_routers)
        return MoeModelOutputWithPast(last_hidden_state=found[0], router_logits=found[1] or None)


class NetworkModel(Holder, PreTrainedModel):  # type: ignore[no-untyped-call]
    """Its layers are those of `netdsl_model`, under the names of the class that is most like it."""

    supports_gradient_checkpointing = True
    _supports_sdpa = True
    netdsl_model: nn.Module
    #: Once a caller has read the logits of a training step, they are worked out along with the loss.
    _reads_logits = False

    def __init__(self, runner: Runner, counterpart: Counterpart | None) -> None:
        super().__init__(counterpart.skeleton.config if counterpart else NetworkConfig())
        vars(self)["netdsl_model"], self._runner = runner.model, runner
        self.main_input_name, self.accepts_loss_kwargs = runner.main_name, runner.is_language_model
        self.base_model_prefix = counterpart.skeleton.base_model_prefix if counterpart else ""
        self.gradient_checkpointing = False
        backbone = vars(self)["_backbone"] = _Backbone(runner, self.config)
        paths = their_paths(counterpart.fit) if counterpart else {}
        hold_layers(self, runner.model, paths, {self.base_model_prefix: backbone})
        owners: dict[Tensor, str] = {}
        ties = {key: owners.setdefault(t, key) for key, t in self.state_dict(keep_vars=True).items()}
        self.all_tied_weights_keys = {key: owner for key, owner in ties.items() if key != owner}
        self._tied_weights_keys = dict(self.all_tied_weights_keys)
        self._keys_to_ignore_on_save = set(self.all_tied_weights_keys)
        self._no_split_modules = set()
        for holder in self.modules():
            if isinstance(holder, Holder):
                holder.training = runner.model.training

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        decoder_input_ids: Tensor | None = None,
        pixel_values: Tensor | None = None,
        input_features: Tensor | None = None,
        **given: Any,
    ) -> Any:
        """`Trainer` passes on only the columns that are named here."""
        if (steps := given.get("netdsl_steps")) and (attention_mask is None or attention_mask.all()):
            return CausalLMOutputWithPast(logits=steps.last_logits(input_ids))
        for name in _UNSUPPORTED:
            if given.get(name) is not None and given[name] is not False:
                raise ValueError(f"a model from `netdsl.to_transformers` does not take `{name}`")
        is_step = self.training and labels is not None
        if is_step and given.get("output_router_logits") and not self._runner.is_balanced:
            raise ValueError(
                "`output_router_logits` asks for a balancing loss, which the program lacks; leave it out, "
                'or load the network with `params={"balanced": True}`'
            )
        has_decoder = "decoder_input_ids" in self._runner.names.values()
        if has_decoder and decoder_input_ids is None and labels is not None:
            decoder_input_ids = self.prepare_decoder_input_ids_from_labels(labels)
        given |= {"attention_mask": attention_mask, "labels": labels, "position_ids": position_ids}
        given |= {"inputs_embeds": inputs_embeds, "token_type_ids": token_type_ids}
        given |= {"decoder_input_ids": decoder_input_ids}
        first = (each for each in (input_ids, pixel_values, input_features) if each is not None)
        call = self._runner.call(given | {self.main_input_name: next(first, None)})
        if labels is not None and self._may_defer_logits(given):
            return self._with_late_logits(call, labels)
        if labels is None:
            results = self._runner.run(call)
        else:
            results = self._with_loss(call, labels, given.get("num_items_in_batch"))
        if "logits" in results and (kept := given.get("logits_to_keep")) is not None:
            results["logits"] = results["logits"][:, slice(-kept, None) if isinstance(kept, int) else kept]
        if self._runner.is_language_model and results.keys() <= {"loss", "logits"}:
            output: ModelOutput = CausalLMOutputWithPast(**results)  # type: ignore[arg-type]
        else:
            loss_first = sorted(results.items(), key=lambda item: item[0] != "loss")
            output = ModelOutput(loss_first)  # type: ignore[no-untyped-call]
        return output.to_tuple() if given.get("return_dict") is False else output

    def _may_defer_logits(self, given: dict[str, Any]) -> bool:
        """An optimised model skips positions only if it gives no logits, and most loops never read them."""
        runner, model = self._runner, self.netdsl_model
        is_step = model.training and torch.is_grad_enabled() and not torch.compiler.is_compiling()
        if not (is_step and origin_of(model).optimize and runner.is_language_model) or self._reads_logits:
            return False
        if given.get("num_items_in_batch") is not None or given.get("logits_to_keep") is not None:
            return False
        outputs = [list(variant.graph.outputs) for variant in runner.graph.variants]
        has_choice = "labels" in runner.graph.optional and all(
            names in (["logits"], ["loss"]) for names in outputs
        )
        # A hook would run twice, and a sharded weight is whole only during the call.
        weights = list(model.parameters())
        is_plain = all(type(w) is nn.Parameter for w in weights) and not any(
            map(is_customized, self.modules())
        )
        learns = any(weight.requires_grad for weight in weights)
        return has_choice and is_plain and learns and given.get("return_dict") is not False

    def _with_late_logits(self, call: Call, labels: Tensor) -> ModelOutput:
        def logits() -> Tensor:
            self._reads_logits = True
            return self._runner.run(kept)["logits"]

        kept = call._replace(inputs={name: tensor.clone() for name, tensor in call.inputs.items()})
        later = replay_later(self.netdsl_model, logits, labels.device)
        loss: Any = self._runner.run(call, with_labels=True)["loss"].float()
        return LateLogits(loss=loss).defer(later)

    def _with_loss(self, call: Call, labels: Tensor, items: Tensor | int | None) -> dict[str, Tensor]:
        """`items` counts the labels of all the batches that make up a step. Only `Trainer` passes it."""
        runner, wants_logits = self._runner, items is None or not self.training
        if call.rows:
            labels = call.rows.packed(F.pad(call.rows.spread(labels, IGNORED)[:, 1:], (1, 0), value=IGNORED))
            labels = labels.masked_fill(~call.rows.kept, IGNORED)
        if "labels" not in call.inputs or (wants_logits and runner.has_usual_loss(call)):
            results = runner.run(call)
            if "loss" not in results and "logits" not in results:
                raise ValueError("labels were given, but the network has no output `loss` or `logits`")
            if "loss" not in results:
                results["loss"] = runner.usual_loss(results["logits"], labels)
        else:
            results = runner.run(call, with_labels=True)
            if wants_logits and "logits" not in results and "labels" in runner.graph.optional:
                results = runner.run(call) | results
        if items is not None and runner.is_language_model:
            # A batch without labels has a mean of NaN, but its gradients are zero.
            count = (labels[:, 1:] != IGNORED).sum()
            results["loss"] = torch.where(count > 0, results["loss"].float(), 0) * count / items
        return results

    def prepare_decoder_input_ids_from_labels(self, labels: Tensor) -> Tensor:
        if (start := getattr(self.config, "decoder_start_token_id", None)) is None:
            raise ValueError("pass decoder_input_ids, or set `config.decoder_start_token_id`")
        return F.pad(labels[:, :-1], (1, 0), value=start).clamp(min=0)

    @property
    def base_model(self) -> nn.Module:
        backbone: nn.Module = vars(self)["_backbone"]
        return backbone

    def get_input_embeddings(self) -> nn.Module:
        if self._runner.embedding is None:
            raise NotImplementedError("the network has no embedding")
        return self.netdsl_model.get_submodule(self._runner.embedding)

    def get_output_embeddings(self) -> nn.Module | None:
        return self.netdsl_model.get_submodule(self._runner.head) if self._runner.head else None

    def resize_token_embeddings(self, *given: Any, **named: Any) -> NoReturn:
        raise ValueError(
            "the program fixes the vocabulary: load the network with the new size, and build it with "
            f'`weights=model, resize=["{self._runner.embedding}"]`'
        )

    def tie_weights(self, *given: Any, **named: Any) -> None:
        """The program has tied them."""

    def train(self, mode: bool = True) -> Self:
        nn.Module.train(self, mode)
        self.netdsl_model.train(mode)
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.netdsl_model._apply(fn, recurse)  # type: ignore[no-untyped-call]
        return self

    def _replicate_for_data_parallel(self) -> NoReturn:
        raise ValueError(
            "`nn.DataParallel` cannot copy this model; start one process for each GPU, with torchrun"
        )

    def enable_input_require_grads(self) -> None:
        self._runner.embeddings_need_grad = True

    def disable_input_require_grads(self) -> None:
        self._runner.embeddings_need_grad = False

    def _set_gradient_checkpointing(
        self, enable: bool = True, gradient_checkpointing_func: Any = None, every_n_layers: int = 1
    ) -> None:
        self.gradient_checkpointing = enable
        self._runner.checkpointing = (gradient_checkpointing_func, every_n_layers) if enable else None

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """It also takes the model's own keys, in which a changed architecture is saved."""
        names = {module: path for path, module in self.named_modules()}
        paths = {path: names.get(module, path) for path, module in self.netdsl_model.named_modules()}
        renamed, known = {}, self.state_dict().keys()
        for key, tensor in state_dict.items():
            path, dot, name = key.rpartition(".")
            renamed[key if key in known else paths.get(path, path) + dot + name] = tensor
        return super().load_state_dict(renamed, strict, assign)

    def save_pretrained(  # type: ignore[override]
        self,
        save_directory: str | os.PathLike[str],
        is_main_process: bool = True,
        state_dict: Mapping[str, Tensor] | None = None,
        max_shard_size: int | str = "50GB",
        safe_serialization: bool = True,
    ) -> None:
        """A folder of `transformers` if its class stands for the model, or else a file of `netdsl.save`."""
        if not is_main_process:
            return
        with (
            self._without_noise(),
            filling_folder(save_directory, outdates=MODEL_FILES, last=CONFIG) as staging,
        ):
            counterpart = None if isinstance(self.config, NetworkConfig) else Counterpart(self.netdsl_model)
            if counterpart is None or differences(counterpart):
                save(self.netdsl_model, os.path.join(staging, WEIGHTS))
                return
            counterpart.config |= {name: getattr(self.config, name, None) for name in _TOKEN_IDS}
            # `Trainer` resumes by `load_state_dict`, which knows only the keys in memory.
            fit = counterpart.fit_of(counterpart.graph, counterpart.untied_tensors())
            write_model(counterpart, fit, staging, max_shard_size)
            if self.can_generate():
                self.generation_config.save_pretrained(staging)

    @contextmanager
    def _without_noise(self) -> Iterator[None]:
        """NEFTune's hook on the embedding is no part of the model."""
        layer = self.get_input_embeddings() if self._runner.embedding else self
        attributes = copy(vars(layer))
        if vars(layer).pop("neftune_noise_alpha", None) is not None:
            layer._forward_hooks = OrderedDict()
        try:
            yield
        finally:
            vars(layer).update(attributes)


class NetworkForCausalLM(NetworkModel, GenerationMixin):  # type: ignore[no-untyped-call]
    _steps: Steps | None = None

    def generate(self, *arguments: Any, **named: Any) -> Any:
        """It has a cache if the model was built with `generate=True`, and no prompt is padded."""
        graph = self._runner.graph
        is_plain = len(graph.inputs) - len(graph.optional) == len(graph.outputs) == 1
        can_step = is_plain and hasattr(self.netdsl_model, "step") and not self.training
        self._steps = Steps(self.netdsl_model) if can_step else None
        try:
            return super().generate(*arguments, **named)
        finally:
            self._steps = None

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, **given: Any
    ) -> dict[str, Any]:
        if given.get("inputs_embeds") is not None or given.get("past_key_values") is not None:
            raise ValueError("a model from `netdsl.to_transformers` generates from ids alone")
        positions = None if attention_mask is None else attention_mask.long().cumsum(1) - 1
        inputs = {"input_ids": input_ids, "attention_mask": attention_mask, "position_ids": positions}
        return inputs | {"netdsl_steps": self._steps}
