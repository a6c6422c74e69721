"""Frozen SmolLM2-135M, in float32 and int8: decoding speed and perplexity, beside `transformers`."""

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

WINDOWS, LENGTH, BATCH = 8, 256, 8


@torch.no_grad()
def perplexity(logits_of: Callable[[Tensor], Any], windows: Tensor) -> float:
    losses = []
    for ids in windows:
        out = logits_of(ids[None, :-1])
        losses.append(F.cross_entropy(getattr(out, "logits", out)[0], ids[1:]))
    return torch.stack(losses).mean().exp().item()


def main() -> None:
    threads = torch.get_num_threads()
    tokenizer = transformers.AutoTokenizer.from_pretrained(CHECKPOINT)
    ids = tokenizer(PROMPT, return_tensors="pt").input_ids
    # Prose from Python's own language reference.
    texts = [" ".join(text.split()[:2000]) for _, text in sorted(topics.items()) if len(text) > 4000]
    windows = torch.tensor([tokenizer(text).input_ids[: LENGTH + 1] for text in texts[:WINDOWS]])
    theirs = transformers.AutoModelForCausalLM.from_pretrained(CHECKPOINT, dtype=torch.float32)
    with warnings.catch_warnings(action="ignore"):
        dynamic = torch.ao.quantization.quantize_dynamic(theirs, {torch.nn.Linear})
    ours = netdsl.load(EXAMPLES / "llama.net").build(weights=CHECKPOINT, generate=True)
    models = {
        "transformers, float32": theirs,
        "transformers, `quantize_dynamic`": dynamic,
        "freeze, float32": netdsl.freeze(ours),
        "freeze, int8": netdsl.freeze(ours, quantize="int8"),
    }
    columns = []
    for count, prompts in ((1, ids), (threads, ids), (threads, ids.repeat(BATCH, 1))):
        torch.set_num_threads(count)
        options = {"attention_mask": torch.ones_like(prompts), "do_sample": False, "eos_token_id": None}
        contenders = {
            name: partial(
                model.generate, prompts, max_new_tokens=NEW_TOKENS, **({} if "freeze" in name else options)
            )
            for name, model in models.items()
        }
        peer, *others = race(contenders, rounds=5, least=0).values()
        columns.append([f"{per_token(peer, NEW_TOKENS)} a step", *(ratio(peer, timing) for timing in others)])
    columns.append([f"{perplexity(model, windows):.2f}" for model in models.values()])
    headings = ["", "1 thread", f"{threads} threads", f"{threads} threads, batch {BATCH}", "Perplexity"]
    print_table("Greedy decoding of SmolLM2-135M", headings, list(zip(models, *columns, strict=True)))


if __name__ == "__main__":
    main()
