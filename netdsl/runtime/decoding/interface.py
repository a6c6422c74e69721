"""What type checkers are told about a model that was built with `generate=True`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from netdsl.runtime.decoding.cache import FastCache
from netdsl.runtime.decoding.sampler import Prompts, Streamer


class GeneratingModel(nn.Module):
    """No model is an instance of it: each generated class has these methods with its own inputs."""

    def new_cache(self, capacity: int = 0) -> FastCache:
        raise NotImplementedError

    def step(self, *inputs: Tensor | FastCache, last_only: bool = False, **named: Tensor | FastCache) -> Any:
        raise NotImplementedError

    def generate(
        self,
        ids: Prompts,
        max_new_tokens: int,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        eos: int | Sequence[int] | None = None,
        *,
        min_p: float | None = None,
        repetition_penalty: float = 1.0,
        stop: Sequence[Sequence[int]] | None = None,
        streamer: Streamer | None = None,
        generator: torch.Generator | None = None,
        cuda_graph: bool = True,
        **inputs: Tensor | list[Tensor] | None,
    ) -> Prompts:
        raise NotImplementedError
