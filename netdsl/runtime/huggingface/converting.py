"""`to_transformers`: chooses between running the program and running the class of `transformers`."""

import re
from contextlib import suppress
from functools import partial
from typing import Any

from torch import nn
from transformers import GenerationConfig

from netdsl.checkpoints.config_origin import Pretrained
from netdsl.checkpoints.configs import read_config
from netdsl.checkpoints.headers import CheckpointError
from netdsl.runtime.huggingface.counterpart import Counterpart
from netdsl.runtime.huggingface.link import Link, can_share
from netdsl.runtime.huggingface.native import differences, native_model
from netdsl.runtime.huggingface.running import Runner
from netdsl.runtime.huggingface.wrapper import NetworkForCausalLM, NetworkModel
from netdsl.runtime.origin import origin_of, unwrapped


def to_transformers(model: nn.Module) -> Any:
    """A `PreTrainedModel` over the same weights, for `Trainer`, TRL and `peft`."""
    pretrained, runner = origin_of(model).pretrained, Runner(unwrapped(model))
    try:
        counterpart = Counterpart(model)
    except ValueError:
        counterpart = None
    if counterpart and _needs_own_class(counterpart, runner) and not differences(counterpart):
        converted = native_model(counterpart)
        converted.netdsl_link = Link(converted, counterpart.model, counterpart.fit)
        # `Trainer` resumes by `load_state_dict`, and would pass over weights stored under published keys.
        converted.save_pretrained = partial(converted.save_pretrained, save_original_format=False)
    else:
        converted = (NetworkForCausalLM if runner.is_language_model else NetworkModel)(runner, counterpart)
    if pretrained:
        _name_the_source(converted, pretrained)
    return converted


def _needs_own_class(counterpart: Counterpart, runner: Runner) -> bool:
    """An adapter for a fused layer has no layer of the program to go on. Other tasks have their losses."""
    fit = counterpart.fit
    is_alike = all(route.only_renames for route in fit.routes.values()) and not fit.routing.slices
    if is_alike and runner.is_language_model and counterpart.reference:
        return False
    return can_share(fit) and counterpart.trains_alike()


def _name_the_source(converted: Any, pretrained: Pretrained) -> None:
    """TRL looks there for the tokenizer, and an adapter records it as its base."""
    on_hub = re.match(r"hf://([^/@]+/[^/@]+)", pretrained.source)
    converted.name_or_path = converted.config.name_or_path = on_hub[1] if on_hub else pretrained.source
    with suppress(CheckpointError):
        for file in pretrained.companions() if converted.can_generate() else ():
            if file.name == "generation_config.json":
                converted.generation_config = GenerationConfig.from_dict(dict(read_config(str(file))))
