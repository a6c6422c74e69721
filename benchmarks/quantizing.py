"""`freeze(quantize="int8")` on SmolLM2-135M: decoding speed and perplexity, beside `transformers`."""

import warnings
from collections.abc import Callable
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from decoding import CHECKPOINT, NEW_TOKENS, PROMPT, per_token
from measuring import EXAMPLES, print_table, race, ratio
from torch import Tensor

import netdsl

WINDOWS, LENGTH = 8, 256


@torch.no_grad()
def perplexity(logits_of: Callable[[Tensor], Any], windows: Tensor) -> float:
    losses = []
    for ids in windows:
        out = logits_of(ids[None, :-1])
        losses.append(F.cross_entropy(getattr(out, "logits", out)[0], ids[1:]))
    return torch.stack(losses).mean().exp().item()


def main() -> None:
    torch.set_num_threads(1)
    tokenizer = transformers.AutoTokenizer.from_pretrained(CHECKPOINT)
    ids = tokenizer(PROMPT, return_tensors="pt").input_ids
    # Prose from Python's own language reference.
    texts = [" ".join(text.split()[:2000]) for _, text in sorted(topics.items()) if len(text) > 4000]
    windows = torch.tensor([tokenizer(text).input_ids[: LENGTH + 1] for text in texts[:WINDOWS]])
    theirs = transformers.AutoModelForCausalLM.from_pretrained(CHECKPOINT, dtype=torch.float32)
    with warnings.catch_warnings(action="ignore"):
        dynamic = torch.ao.quantization.quantize_dynamic(theirs, {torch.nn.Linear})
    ours = netdsl.freeze(
        netdsl.load(EXAMPLES / "llama.net").build(weights=CHECKPOINT, generate=True), quantize="int8"
    )
    options = {"attention_mask": torch.ones_like(ids), "do_sample": False, "eos_token_id": None}
    models = {
        "transformers, float32": theirs,
        "transformers, `quantize_dynamic`": dynamic,
        "netdsl, int8": ours,
    }
    contenders = {
        name: partial(model.generate, ids, max_new_tokens=NEW_TOKENS, **({} if model is ours else options))
        for name, model in models.items()
    }
    timings = race(contenders, rounds=5, least=0)
    torch.set_num_threads(torch.get_num_interop_threads())
    peer = next(iter(timings.values()))
    rows = [
        (name, per_token(timing, NEW_TOKENS), ratio(peer, timing), f"{perplexity(models[name], windows):.2f}")
        for name, timing in timings.items()
    ]
    print_table(
        "Greedy decoding of SmolLM2-135M on one thread", ["", "Per token", "Speed-up", "Perplexity"], rows
    )


if __name__ == "__main__":
    main()
