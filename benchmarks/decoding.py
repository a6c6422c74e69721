"""Greedy decoding of SmolLM2-135M in tokens a second, beside `transformers` and llama.cpp.

llama.cpp runs Q8_0, with and without flash attention. Each of its figures is that of its best settings.
"""

import argparse
import inspect
import textwrap
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import llama_cpp_peer
import torch
import torch.nn.functional as F
import transformers
from measuring import EXAMPLES, print_table, race
from texts import articles
from torch import Tensor

import netdsl

CHECKPOINT = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS, LENGTH, BATCH = 64, 256, 8
Generate = Callable[[Tensor, int], Tensor]
OURS = {
    "int8": {"quantize": "int8"},
    "float32": {},
    "torch_int8": {"quantize": "int8", "engine": "torch"},
    "torch_float32": {"engine": "torch"},
}
THEIRS = {"transformers": {}, "transformers_lookup": {"prompt_lookup_num_tokens": 7}}
#: The numbers of tokens that it may guess.
LLAMA_CPP = {"llama.cpp": [0], "llama.cpp_lookup": [3, 10]}
ALL, USUAL = [*OURS, *LLAMA_CPP, *THEIRS], ["int8", *LLAMA_CPP]


def from_transformers(model: Any, options: dict[str, Any], ids: Tensor, count: int) -> Tensor:
    mask = torch.ones_like(ids)
    return model.generate(
        ids, attention_mask=mask, max_new_tokens=count, min_new_tokens=count, do_sample=False, **options
    )


def logits_in_steps(frozen: Any, ids: Tensor) -> Tensor:
    """From what `generate` runs, as `forward` is another program."""
    if isinstance(frozen._decoder, str):
        return frozen.step(ids, frozen.new_cache())
    return frozen._decoder.logits_of(ids)


@torch.no_grad()
def perplexity(logits_of: Callable[[Tensor], Tensor], windows: Tensor) -> str:
    losses = [F.cross_entropy(logits_of(ids[None, :-1])[0], ids[1:]) for ids in windows]
    return f"{torch.stack(losses).mean().exp():.2f}"


def contender(name: str, plain: Any) -> tuple[list[Generate], Callable[[Tensor], Tensor] | None]:
    """Its settings, and what gives its logits."""
    if name in OURS:
        frozen = netdsl.freeze(plain, **OURS[name])
        print(name, str(frozen).splitlines()[-1])
        return [frozen.generate], partial(logits_in_steps, frozen)
    if name in LLAMA_CPP:
        settings = product((False, True), LLAMA_CPP[name])
        runs = [llama_cpp_peer.generator(CHECKPOINT, *each) for each in settings]
        return runs, None if "lookup" in name else llama_cpp_peer.scorer(CHECKPOINT)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(CHECKPOINT, dtype=torch.float32)
    return [partial(from_transformers, theirs, THEIRS[name])], None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="contender", help=f"{', '.join(ALL)}; by default {', '.join(USUAL)}"
    )
    parser.add_argument("--all", action="store_true", help="every contender, which takes much longer")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if unknown := set(options.names) - set(ALL):
        parser.error(f"no contender is called {' or '.join(sorted(unknown))}")
    names = options.names or (ALL if options.all else USUAL)
    if not llama_cpp_peer.is_installed() and set(names) & set(LLAMA_CPP):
        print(llama_cpp_peer.ADVICE)
        names = [name for name in names if name not in LLAMA_CPP]
    tokenizer = transformers.AutoTokenizer.from_pretrained(CHECKPOINT)
    windows = torch.tensor([tokenizer(text).input_ids[: LENGTH + 1] for text in articles()[:8]])
    code = inspect.getsource(textwrap.shorten)
    prose, repeating = (
        tokenizer(text, return_tensors="pt").input_ids
        for text in ("The history of the city of Paris begins", f"{code}\n\n# The same again:\n{code[:30]}")
    )
    plain = netdsl.load(EXAMPLES / "llama.net").build(weights=CHECKPOINT, generate=True).eval()
    contenders, perplexities = {}, {}
    for name in names:
        contenders[name], logits_of = contender(name, plain)
        perplexities[name] = perplexity(logits_of, windows) if logits_of else ""
        print(name, "writes", repr(tokenizer.decode(contenders[name][0](prose, NEW_TOKENS)[0])))
    # Each job has its prompts, its new tokens, and the tokens that count. Times include the prompt.
    jobs = {
        "Prose": (prose, NEW_TOKENS, NEW_TOKENS),
        f"Repeating a prompt of {repeating.shape[1]}": (repeating, 2 * NEW_TOKENS, 2 * NEW_TOKENS),
        f"Reading a prompt of {LENGTH}": (windows[:1, :LENGTH], 1, LENGTH),
        f"Batch of {BATCH}": (windows[:BATCH, :8], NEW_TOKENS, BATCH * NEW_TOKENS),
    }
    rows = {name: [name] for name in names}
    for ids, count, tokens in jobs.values():
        able = [name for name in names if len(ids) == 1 or not ("lookup" in name or name in LLAMA_CPP)]
        runs = {
            f"{name} {at}": partial(run, ids, count)
            for name in able
            for at, run in enumerate(contenders[name])
        }
        timings = race(runs, rounds=options.rounds, least=0)
        for name, row in rows.items():
            seconds = [timing.median for key, timing in timings.items() if key.split()[0] == name]
            row.append(f"{tokens / min(seconds):.0f}" if seconds else "")
    title = f"Tokens a second on {torch.get_num_threads()} threads; the plain build's perplexity is "
    lines = [[*row, perplexities[name]] for name, row in rows.items()]
    print_table(title + perplexity(plain, windows), ["", *jobs, "Perplexity"], lines)


if __name__ == "__main__":
    main()
