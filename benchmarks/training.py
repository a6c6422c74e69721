"""Training with `optimize=True`, beside `transformers` on real text and beside the plain build.

Arguments choose the cases; see `CASES`. Without any, the headline cases run. `--tiny` is a quick trial.
"""

import argparse
import ast
import random
import resource
import subprocess
import sys
import sysconfig
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

import cases
import torch
import transformers as hf
from measuring import EXAMPLES, print_table, race, ratio, scratch_folder
from modules import training_step
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn

import netdsl
from netdsl.runtime.inputs import example_inputs

SMOL, BERT = "HuggingFaceTB/SmolLM2-135M-Instruct", "google-bert/bert-base-uncased"
CLASSIFIER = """
import "bert.net" as bert
param layers = 12
input ids: int64[B, T]
input keep: bool[B, T]
input labels: int64[B]
pooled = bert(ids, ids * 0, keep, layers=layers, until="pooled", name="backbone")
cross_entropy(linear(pooled, 2, name="head"), labels)
"""
OURS, PEER = "optimize=True", "transformers"

Batch = dict[str, Any]
Rows = list[list[int]]


class Settings(NamedTuple):
    rows: int
    length: int
    steps: int
    #: None is full depth.
    layers: int | None
    device: str


class Contender(NamedTuple):
    #: Makes the model, and the function from a batch to its loss.
    make: Callable[[], tuple[nn.Module, Callable[[Batch], Tensor]]]
    batches: list[Batch]


@cache
def functions() -> list[str]:
    """The functions with a docstring in Python's own library, in a random order."""
    found = []
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-h]*.py")):
        nodes = ast.walk(ast.parse(path.read_bytes()))
        found += [ast.unparse(n) for n in nodes if isinstance(n, ast.FunctionDef) and ast.get_docstring(n)]
    return random.Random(0).sample(found, len(found))


def examples(checkpoint: str, settings: Settings) -> list[Rows]:
    """Of many random batches, those whose share of real tokens is nearest to 60%."""
    tokenize = hf.AutoTokenizer.from_pretrained(checkpoint)
    rows = tokenize(functions()[:1024], truncation=True, max_length=settings.length)["input_ids"]
    batches = [rows[at : at + settings.rows] for at in range(0, len(rows) - settings.rows + 1, settings.rows)]
    return sorted(batches, key=lambda batch: abs(real_share([padded(batch)]) - 0.6))[: settings.steps]


def sorted_by_length(batches: list[Rows]) -> list[Rows]:
    rows, size = sorted((row for batch in batches for row in batch), key=len), len(batches[0])
    return [rows[at : at + size] for at in range(0, len(rows), size)]


def padded(rows: Rows) -> Batch:
    labels = nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), batch_first=True, padding_value=-100)
    return {"input_ids": labels.clamp(min=0), "attention_mask": labels >= 0, "labels": labels}


def flattened(rows: Rows) -> Batch:
    """One row without padding, as TRL's `padding_free` makes too."""
    return dict(hf.DataCollatorWithFlattening()([{"input_ids": row} for row in rows]))


def real_share(batches: list[Batch]) -> float:
    masks = [batch.get("attention_mask", batch["input_ids"] >= 0) for batch in batches]
    return sum(int(mask.sum()) for mask in masks) / sum(mask.numel() for mask in masks)


def call_ours(model: nn.Module, batch: Batch) -> Tensor:
    return model(batch["input_ids"], batch.get("attention_mask"), batch["labels"])


def call_peer(model: nn.Module, batch: Batch) -> Tensor:
    return model(**batch).loss


def smol(
    settings: Settings, is_ours: bool, lora: bool = False, checkpoints: bool = False, compiles: bool = False
) -> Any:
    depth = {"num_hidden_layers": settings.layers} if settings.layers else {}
    model = hf.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32, use_cache=False, **depth)
    if is_ours:
        network = netdsl.load(EXAMPLES / "llama.net", params={"layers": model.config.num_hidden_layers})
        model = network.build(weights=model.state_dict(), optimize=True)
    if checkpoints:
        model.activation_checkpointing_enable()
    if lora:
        names = ["gate", "up", "down"] if is_ours else ["gate_proj", "up_proj", "down_proj"]
        targets = ["q_proj", "k_proj", "v_proj", "o_proj", *names]
        model = get_peft_model(model, LoraConfig(r=16, target_modules=targets))
    run = torch.compile(model, dynamic=True) if compiles else model
    return model, partial(call_ours if is_ours else call_peer, run)


def classifier(settings: Settings, is_ours: bool) -> Any:
    """Neither has dropout. The head is new anyway, so both start from random weights."""
    layers = settings.layers or 12
    if not is_ours:
        config = hf.BertConfig(
            num_hidden_layers=layers, hidden_dropout_prob=0, attention_probs_dropout_prob=0
        )
        return (model := hf.BertForSequenceClassification(config)), partial(call_peer, model)
    (scratch_folder() / "bert.net").write_text((EXAMPLES / "bert.net").read_text())
    (path := scratch_folder() / "classifier.net").write_text(CLASSIFIER)
    model = netdsl.load(path, params={"layers": layers}).build(optimize=True)
    return model, partial(call_ours, model)


def uneven(settings: Settings, lora: bool = False, tuned: bool = False) -> dict[str, Contender]:
    """`tuned` adds the peer's other settings. Each contender takes the same examples."""
    rows = examples(SMOL, settings)
    ours, peer = (partial(smol, settings, is_ours, lora) for is_ours in (True, False))
    random_order, by_length = list(map(padded, rows)), list(map(padded, sorted_by_length(rows)))
    contenders = {PEER: Contender(peer, random_order), OURS: Contender(ours, random_order)}
    if tuned:
        contenders[f"{PEER}, sorted by length"] = Contender(peer, by_length)
        contenders[f"{PEER}, flattening collator"] = Contender(peer, list(map(flattened, rows)))
        contenders[f"{PEER}, checkpointing"] = Contender(partial(peer, checkpoints=True), random_order)
        contenders[f"{OURS}, sorted by length"] = Contender(ours, by_length)
    if settings.device != "cpu":
        contenders[f"{PEER}, torch.compile"] = Contender(partial(peer, compiles=True), random_order)
    return contenders


def full(settings: Settings) -> dict[str, Contender]:
    stream = torch.tensor([token for rows in examples(SMOL, settings) for row in rows for token in row])
    size = settings.rows // 2 * settings.length
    blocks = stream[: len(stream) // size * size].view(-1, settings.rows // 2, settings.length)
    batches = [{"input_ids": ids, "labels": ids} for ids in blocks[: settings.steps]]
    return {name: Contender(partial(smol, settings, name == OURS), batches) for name in (PEER, OURS)}


def bert(settings: Settings, tuned: bool = False) -> dict[str, Contender]:
    def labelled(batches: list[Rows]) -> list[Batch]:
        return [padded(rows) | {"labels": torch.arange(len(rows)) % 2} for rows in batches]

    rows = examples(BERT, settings)
    found = {
        name: Contender(partial(classifier, settings, name == OURS), labelled(rows)) for name in (PEER, OURS)
    }
    by_length = found[PEER]._replace(batches=labelled(sorted_by_length(rows)))
    return found | ({f"{PEER}, sorted by length": by_length} if tuned else {})


RACES: dict[str, Callable[[Settings], dict[str, Contender]]] = {
    "smollm2": uneven,
    "lora": partial(uneven, lora=True),
    "bert": bert,
    "full": full,
    "smollm2-peers": partial(uneven, tuned=True),
    "lora-peers": partial(uneven, lora=True, tuned=True),
    "bert-peers": partial(bert, tuned=True),
}
HEADLINE = ["smollm2", "lora", "bert", "full"]
CASES = [*RACES, "peak", "examples", "narrow", "gated"]


class Trainer:
    """Whole steps with the optimiser, on a contender's batches in turn. A GPU runs them in bfloat16."""

    def __init__(self, contender: Contender, device: str) -> None:
        self.model, self.loss = contender.make()
        weights = [weight for weight in self.model.to(device).train().parameters() if weight.requires_grad]
        self.optimizer, self.device = torch.optim.AdamW(weights, lr=1e-5, fused=True), device
        self.batches: Iterator[Batch] = cycle(contender.batches)

    def step(self) -> None:
        batch = {name: value.to(self.device) for name, value in next(self.batches).items()}
        with torch.autocast(self.device, torch.bfloat16, enabled=self.device != "cpu"):
            loss = self.loss(batch)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        loss.item()


def saved_bytes(model: nn.Module, run: Callable[[], object]) -> int:
    """The storages that autograd is given for the backward pass, each once and without the weights."""
    saved: list[Tensor] = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: saved.append(tensor.detach()), lambda none: none
    ):
        run()
    sizes = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in saved}
    weights = {weight.untyped_storage().data_ptr() for weight in model.parameters()}
    return sum(size for pointer, size in sizes.items() if pointer not in weights)


def saved_ratio(lean: nn.Module, plain: nn.Module, *inputs: Tensor | None) -> float:
    return saved_bytes(lean, partial(lean, *inputs)) / saved_bytes(plain, partial(plain, *inputs))


def run_race(case: str, settings: Settings) -> list[list[object]]:
    """Each contender races the first. Sorting makes steps uneven, so the ratio is of the total times."""
    (first, baseline), *others = RACES[case](settings).items()
    rows, trainers = [], {first: Trainer(baseline, settings.device)}
    for name, contender in others:
        trainers = {first: trainers[first], name: Trainer(contender, settings.device)}
        saved = {}
        for key, each in ((first, baseline), (name, contender)):
            batch = {port: value.to(settings.device) for port, value in each.batches[0].items()}
            with torch.autocast(settings.device, torch.bfloat16, enabled=settings.device != "cpu"):
                saved[key] = saved_bytes(trainers[key].model, partial(trainers[key].loss, batch))
        steps = {key: trainer.step for key, trainer in trainers.items()}
        theirs, own = (sum(timing.rounds) for timing in race(steps, len(contender.batches), least=0).values())
        seconds = [f"{total / len(contender.batches):.2f} s" for total in (theirs, own)]
        memory = f"{saved[name] / saved[first]:.2f}x of {saved[first] / 2**30:.2f} GiB"
        rows.append(
            [case, name, f"{real_share(contender.batches):.0%}", *seconds, f"{theirs / own:.2f}x", memory]
        )
        print(*rows[-1], sep=" | ", file=sys.stderr, flush=True)
    return rows


def print_own_peak(case: str, name: str, settings: Settings) -> None:
    trainer = Trainer(RACES[case](settings)[name], settings.device)
    for _ in range(2):
        trainer.step()
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(resident if settings.device == "cpu" else torch.cuda.max_memory_allocated())


def peaks(flags: list[str]) -> None:
    """Each in a process of its own."""
    rows = []
    for case in HEADLINE:
        commands = [[sys.executable, __file__, case, "--peak-of", name, *flags] for name in (PEER, OURS)]
        theirs, ours = (int(subprocess.check_output(command).split()[-1]) for command in commands)
        rows.append([case, f"{theirs / 2**30:.2f} GiB", f"{ours / 2**30:.2f} GiB", f"{ours / theirs:.2f}x"])
    print_table("The peak memory of the whole process", ["Case", PEER, OURS, "Ratio"], rows)


def each_example(names: list[str], rounds: int) -> None:
    rows = []
    for name in names:
        case = cases.CASES[name]
        network = netdsl.load(EXAMPLES / f"{name}.net", params=case.params or {})
        plain, lean = network.build(), network.build(optimize=True)
        rows.append([name])
        for dims in (case.small, case.large):
            inputs = example_inputs(network, dims)
            if "labels" in network.graph.optional:
                inputs += [None, inputs[0]]
            steps = {"plain": training_step(plain, *inputs), "lean": training_step(lean, *inputs)}
            rows[-1] += [ratio(*race(steps, rounds).values()), f"{saved_ratio(lean, plain, *inputs):.2f}x"]
        print(*rows[-1], sep=" | ", file=sys.stderr, flush=True)
    headings = ["Example", "Small: speed", "saved", "Large: speed", "saved"]
    print_table("Forward and backward with optimize=True, beside the plain build", headings, rows)


def llama(width: int, hidden: int, heads: int, kv_heads: int, layers: int = 4) -> netdsl.Network:
    params = {
        "vocab": 256,
        "width": width,
        "hidden": hidden,
        "layers": layers,
        "heads": heads,
        "kv_heads": kv_heads,
    }
    return netdsl.load(EXAMPLES / "llama.net", params=params)


def narrow_llamas() -> None:
    rows = []
    for width, hidden, shape in ((128, 344, (2, 32)), (128, 344, (16, 128)), (512, 1368, (8, 128))):
        network, ids = llama(width, hidden, width // 32, width // 32), torch.randint(256, shape)
        plain, lean = network.build(), network.build(optimize=True)
        steps = {
            name: training_step(model, ids, None, ids) for name, model in (("plain", plain), ("lean", lean))
        }
        saved = saved_ratio(lean, plain, ids, None, ids)
        rows.append((width, "{} x {}".format(*shape), ratio(*race(steps, 21).values()), f"{saved:.2f}x"))
    print_table("Llamas of 4 layers, beside the plain build", ["Width", "Tokens", "Speed", "Saved"], rows)


def gated_blocks() -> None:
    rows = []
    for width in (256, 512):
        x = torch.randn(16, 128, width, requires_grad=True)
        gated = netdsl.loads(f"swiglu(glu_width({width}))", input_shape=x.shape)
        gelu = netdsl.loads(f"feed_forward({4 * width}, bias=False)", input_shape=x.shape)
        models = {"gelu": gelu.build(), "plain": gated.build(), "lean": gated.build(optimize=True)}
        timings = race({name: training_step(model, x) for name, model in models.items()}, rounds=21)
        saved = saved_ratio(models["lean"], models["plain"], x)
        rows.append(
            (width, *(ratio(timings[name], timings["gelu"]) for name in ("plain", "lean")), f"{saved:.2f}x")
        )
    headings = ["Width", "Plain SwiGLU", "Optimised", "Saved activations, beside plain SwiGLU"]
    print_table("Time of a SwiGLU step, over that of a GELU block with as many parameters", headings, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"{', '.join(CASES)}, or example:NAME")
    parser.add_argument("--rows", type=int, default=8, help="examples in a batch")
    parser.add_argument("--length", type=int, default=192, help="the most tokens in an example")
    parser.add_argument("--steps", type=int, default=2, help="timed steps, each on a batch of its own")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--peak-of", help=argparse.SUPPRESS)
    options = parser.parse_args()
    chosen = options.cases or HEADLINE
    named = [name.removeprefix("example:") for name in chosen if name not in CASES]
    if unknown := [name for name in named if name not in cases.CASES]:
        parser.error(f"there is no case {unknown[0]}")
    settings = Settings(options.rows, options.length, options.steps, None, options.device)
    settings = settings._replace(rows=4, length=96, steps=1, layers=1) if options.tiny else settings
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    if options.peak_of:
        return print_own_peak(chosen[0], options.peak_of, settings)
    if rows := [row for case in chosen if case in RACES for row in run_race(case, settings)]:
        headings = ["Case", "Contender", "Real tokens", PEER, "Contender", "Speed", "Saved activations"]
        print_table("A training step with AdamW, beside transformers on random batches", headings, rows)
    if "peak" in chosen:
        flags = [f"--{name}={getattr(options, name)}" for name in ("rows", "length", "device")]
        peaks([*flags, "--tiny"] if options.tiny else flags)
    for name, run in (("narrow", narrow_llamas), ("gated", gated_blocks)):
        if name in chosen:
            run()
    if named or "examples" in chosen:
        each_example(named or list(cases.CASES), 1 if options.tiny else 7)
    return None


if __name__ == "__main__":
    main()
