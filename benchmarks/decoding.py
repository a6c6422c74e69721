"""Greedy decoding of SmolLM2-135M in tokens a second, beside `transformers` and llama.cpp.

llama.cpp is a peer if llama-cpp-python is installed and --gguf names the checkpoint converted to Q8_0.
"""

import argparse
import inspect
import textwrap
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from measuring import EXAMPLES, Timing, print_table, race
from texts import articles
from torch import Tensor

import netdsl
from netdsl.runtime.engines.decoder import Sequences

CHECKPOINT = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The capital of France is"
NEW_TOKENS, LENGTH, BATCH = 64, 256, 8
Generate = Callable[[Tensor, int], object]
OURS = {
    "int8": {"quantize": "int8"},
    "float32": {},
    "torch_int8": {"quantize": "int8", "engine": "torch"},
    "torch_float32": {"engine": "torch"},
}
THEIRS = {"transformers": {}, "transformers_lookup": {"prompt_lookup_num_tokens": 7}}


def per_token(timing: Timing, tokens: int) -> Timing:
    return Timing([seconds / tokens for seconds in timing.rounds])


def llama_cpp(path: Path, looks_up: bool) -> Generate:
    from llama_cpp import Llama
    from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

    draft, threads = (
        LlamaPromptLookupDecoding(num_pred_tokens=7) if looks_up else None,
        torch.get_num_threads(),
    )
    model = Llama(
        str(path), n_ctx=1024, n_threads=threads, n_threads_batch=threads, draft_model=draft, verbose=False
    )

    def generate(ids: Tensor, count: int) -> object:
        # Otherwise it would keep the last prompt's cache.
        model.reset()
        tokens = model.generate(ids[0].tolist(), temp=0, repeat_penalty=1.0)
        return [next(tokens) for _ in range(count)]

    return generate


def from_transformers(model: Any, options: dict[str, Any], ids: Tensor, count: int) -> object:
    mask = torch.ones_like(ids)
    return model.generate(
        ids, attention_mask=mask, max_new_tokens=count, min_new_tokens=count, do_sample=False, **options
    )


def logits_in_steps(frozen: Any, ids: Tensor) -> Tensor:
    """From what `generate` runs, as `forward` is another program."""
    if isinstance(frozen._decoder, str):
        return frozen.step(ids, frozen.new_cache())
    positions = torch.arange(ids.shape[1])[None].numpy()
    return torch.from_numpy(Sequences(frozen._decoder, 1).step(ids.numpy(), positions, ids.shape[1]))


@torch.no_grad()
def perplexity(logits_of: Callable[[Tensor], Tensor], windows: Tensor) -> str:
    losses = [F.cross_entropy(logits_of(ids[None, :-1])[0], ids[1:]) for ids in windows]
    return f"{torch.stack(losses).mean().exp():.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="contender", help=", ".join([*OURS, *THEIRS]))
    parser.add_argument("--headline", action="store_true", help="int8 alone, in fewer rounds")
    parser.add_argument("--gguf", type=Path)
    options = parser.parse_args()
    if unknown := set(options.names) - {*OURS, *THEIRS}:
        parser.error(f"no contender is called {' or '.join(sorted(unknown))}")
    tokenizer = transformers.AutoTokenizer.from_pretrained(CHECKPOINT)
    windows = torch.tensor([tokenizer(text).input_ids[: LENGTH + 1] for text in articles()[:8]])
    code = inspect.getsource(textwrap.shorten)
    prose, repeating = (
        tokenizer(text, return_tensors="pt").input_ids
        for text in ("The history of the city of Paris begins", f"{code}\n\n# The same again:\n{code[:30]}")
    )
    plain = netdsl.load(EXAMPLES / "llama.net").build(weights=CHECKPOINT, generate=True).eval()
    contenders: dict[str, Generate] = {}
    perplexities = {"plain build": perplexity(plain, windows)}
    for name in options.names or (["int8"] if options.headline else [*OURS, *THEIRS]):
        if name in OURS:
            frozen = netdsl.freeze(plain, **OURS[name])
            print(name, str(frozen).splitlines()[-1])
            contenders[name] = frozen.generate
            perplexities[name] = perplexity(partial(logits_in_steps, frozen), windows)
        else:
            theirs = transformers.AutoModelForCausalLM.from_pretrained(CHECKPOINT, dtype=torch.float32)
            contenders[name] = partial(from_transformers, theirs, THEIRS[name])
    if options.gguf:
        contenders |= {
            "llama.cpp": llama_cpp(options.gguf, False),
            "llama.cpp_lookup": llama_cpp(options.gguf, True),
        }
    # Each job has its prompts, its new tokens, and the tokens that count. Times include the prompt.
    jobs = {
        "Prose": (prose, NEW_TOKENS, NEW_TOKENS),
        f"Repeating a prompt of {repeating.shape[1]}": (repeating, 2 * NEW_TOKENS, 2 * NEW_TOKENS),
        f"Reading a prompt of {LENGTH}": (windows[:1, :LENGTH], 1, LENGTH),
        f"Batch of {BATCH}": (windows[:BATCH, :8], NEW_TOKENS, BATCH * NEW_TOKENS),
    }
    rows = {name: [name] for name in contenders}
    for ids, count, tokens in jobs.values():
        able = [name for name in contenders if len(ids) == 1 or not ("lookup" in name or "llama" in name)]
        runs = {name: partial(contenders[name], ids, count) for name in able}
        timings = race(runs, rounds=3 if options.headline else 5, least=0)
        for name, row in rows.items():
            row.append(f"{tokens / timings[name].median:.0f}" if name in timings else "")
    title = f"Tokens a second on {torch.get_num_threads()} threads; the plain build's perplexity is "
    lines = [[*row, perplexities.get(name, "")] for name, row in rows.items()]
    print_table(title + perplexities["plain build"], ["", *jobs, "Perplexity"], lines)


if __name__ == "__main__":
    main()
