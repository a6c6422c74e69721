"""Training with `optimize=True`, beside `transformers` on real text and beside the plain build.

Arguments choose the cases; see `CASES`. Without any, all run. `--tiny` is a quick trial.
"""

import argparse
import ast
import random
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from itertools import cycle
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import cases
import torch
import transformers as hf
from measuring import EXAMPLES, print_table, race, ratio, scratch_folder
from modules import training_step
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from trl.trainer.utils import add_fused_lm_head

import netdsl
from netdsl.runtime.inputs import example_inputs

sys.path.append(str(EXAMPLES.parent))
from tests.sizing.measuring import AllocationTracker, storage_bytes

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


def call_trl(model: nn.Module, batch: Batch) -> Tensor:
    """The loss of `SFTTrainer`, whose head runs in tiles and only where there is a label."""
    out = model(**batch, fused_lm_head=True)
    return -out.log_probs.sum() / out.label_mask.sum()


def smol(settings: Settings, call: Callable[..., Tensor], *options: str) -> Any:
    """The options are "lora", "checkpointing" and "compile"."""
    depth = {"num_hidden_layers": settings.layers} if settings.layers else {}
    model = hf.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32, use_cache=False, **depth)
    if call is call_ours:
        network = netdsl.load(EXAMPLES / "llama.net", params={"layers": model.config.num_hidden_layers})
        model = network.build(weights=model.state_dict(), optimize=True)
    if call is call_trl:
        add_fused_lm_head(model)
    if "checkpointing" in options:
        model.activation_checkpointing_enable()
    if "lora" in options:
        names = ["gate", "up", "down"] if call is call_ours else ["gate_proj", "up_proj", "down_proj"]
        targets = ["q_proj", "k_proj", "v_proj", "o_proj", *names]
        model = get_peft_model(model, LoraConfig(r=16, target_modules=targets))
    return model, partial(call, torch.compile(model, dynamic=True) if "compile" in options else model)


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


def uneven(settings: Settings) -> dict[str, Contender]:
    """With the peer's other settings. Each contender takes the same examples."""
    rows = examples(SMOL, settings)
    ours, peer, trl = (partial(smol, settings, call) for call in (call_ours, call_peer, call_trl))
    random_order, by_length = list(map(padded, rows)), list(map(padded, sorted_by_length(rows)))
    contenders = {
        PEER: Contender(peer, random_order),
        OURS: Contender(ours, random_order),
        f"{PEER}, sorted by length": Contender(peer, by_length),
        f"{PEER}, flattening collator": Contender(peer, list(map(flattened, rows))),
        "TRL, padding-free": Contender(trl, list(map(flattened, rows))),
        "TRL, checkpointing": Contender(partial(trl, "checkpointing"), random_order),
    }
    if settings.device != "cpu":
        contenders[f"{PEER}, torch.compile"] = Contender(partial(peer, "compile"), random_order)
    return contenders


def both(settings: Settings, batches: list[Batch], *options: str) -> dict[str, Contender]:
    calls = {PEER: call_peer, OURS: call_ours}
    return {name: Contender(partial(smol, settings, call, *options), batches) for name, call in calls.items()}


def lora(settings: Settings) -> dict[str, Contender]:
    return both(settings, list(map(padded, examples(SMOL, settings))), "lora")


def full(settings: Settings) -> dict[str, Contender]:
    stream = torch.tensor([token for rows in examples(SMOL, settings) for row in rows for token in row])
    size = settings.rows // 2 * settings.length
    blocks = stream[: len(stream) // size * size].view(-1, settings.rows // 2, settings.length)
    batches = [{"input_ids": ids, "labels": ids} for ids in blocks[: settings.steps]]
    return both(settings, batches)


def bert(settings: Settings) -> dict[str, Contender]:
    def labelled(batches: list[Rows]) -> list[Batch]:
        return [padded(rows) | {"labels": torch.arange(len(rows)) % 2} for rows in batches]

    rows = examples(BERT, settings)
    found = {
        name: Contender(partial(classifier, settings, name == OURS), labelled(rows)) for name in (PEER, OURS)
    }
    by_length = found[PEER]._replace(batches=labelled(sorted_by_length(rows)))
    return found | {f"{PEER}, sorted by length": by_length}


RACES = {"smollm2": uneven, "lora": lora, "bert": bert, "full": full}
CASES = [*RACES, "examples", "narrow", "gated"]


class Trainer:
    """Whole steps with the optimiser. A GPU runs them in bfloat16."""

    def __init__(self, make: Callable[[], Any], device: str) -> None:
        self.model, self.loss_of = make()
        weights = [weight for weight in self.model.to(device).train().parameters() if weight.requires_grad]
        self.optimizer, self.device = torch.optim.AdamW(weights, lr=1e-5, fused=True), device

    def loss(self, batch: Batch) -> Tensor:
        with torch.autocast(self.device, torch.bfloat16, enabled=self.device != "cpu"):
            return self.loss_of({name: value.to(self.device) for name, value in batch.items()})

    def update(self) -> None:
        self.optimizer.step()
        self.optimizer.zero_grad()

    def stepping(self, batches: list[Batch]) -> Callable[[], None]:
        """Each call takes the next batch."""
        following = cycle(batches)

        def step() -> None:
            (loss := self.loss(next(following))).backward()
            self.update()
            loss.item()

        return step

    def memory(self, batch: Batch) -> tuple[int, int]:
        """Takes a step. The bytes that it saves, and the peak of all tensors with the optimiser's state."""
        with AllocationTracker(self.model, []) as tracker:
            with counting_saved(self.model) as saved:
                loss = self.loss(batch)
            loss.backward()
        self.update()
        state = [tensor for each in self.optimizer.state.values() for tensor in each.values()]
        return sum(saved.values()), tracker.peak + storage_bytes([*self.model.parameters(), *state])


@contextmanager
def counting_saved(model: nn.Module) -> Iterator[dict[object, int]]:
    """The bytes of the storages that autograd is given for the backward pass, without the weights."""
    weights, sizes = {weight.untyped_storage().data_ptr() for weight in model.parameters()}, {}

    def count(tensor: Tensor) -> Tensor:
        if (storage := tensor.untyped_storage()).data_ptr() not in weights:
            sizes[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        yield sizes


def saved_bytes(model: nn.Module, run: Callable[[], object]) -> int:
    with counting_saved(model) as saved:
        run()
    return sum(saved.values())


def saved_ratio(lean: nn.Module, plain: nn.Module, *inputs: Tensor | None) -> float:
    return saved_bytes(lean, partial(lean, *inputs)) / saved_bytes(plain, partial(plain, *inputs))


def run_race(case: str, settings: Settings) -> list[list[object]]:
    """Sorting makes steps uneven, so the ratio is of the total times. Measuring memory is the warm-up."""
    contenders, trainer_of = RACES[case](settings), cache(partial(Trainer, device=settings.device))
    longest = {
        name: max(each.batches, key=lambda x: x["input_ids"].numel()) for name, each in contenders.items()
    }
    memory = {name: trainer_of(each.make).memory(longest[name]) for name, each in contenders.items()}
    steps = {name: trainer_of(each.make).stepping(each.batches) for name, each in contenders.items()}
    timings = race(steps, len(contenders[PEER].batches), least=0, is_warm=settings.device == "cpu")
    seconds = {name: fmean(timing.rounds) for name, timing in timings.items()}
    return [
        [
            *(case, name, f"{real_share(each.batches):.0%}"),
            *(f"{seconds[name]:.2f} s", f"{seconds[PEER] / seconds[name]:.2f}x"),
            *(f"{memory[name][0] / memory[PEER][0]:.3f}x", f"{memory[name][1] / 2**30:.2f} GiB"),
        ]
        for name, each in contenders.items()
    ]


def each_example(names: list[str], rounds: int) -> None:
    rows = []
    for name in names:
        case = cases.CASES[name]
        network = netdsl.load(EXAMPLES / f"{name}.net", params=case.params or {})
        plain = network.build()
        lean = network.build(optimize=True, weights=plain)
        rows.append([name])
        for dims in (case.small, case.large):
            inputs = example_inputs(network, dims)
            ids = [x.random_(1000) for x in inputs if x.dtype is torch.int64]
            inputs += [ids[-1] if port == "labels" else None for port in network.graph.optional]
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
        rows.append((width, "{} x {}".format(*shape), ratio(*race(steps, 11).values()), f"{saved:.2f}x"))
    print_table("Llamas of 4 layers, beside the plain build", ["Width", "Tokens", "Speed", "Saved"], rows)


def gated_blocks() -> None:
    rows = []
    for width in (256, 512):
        x = torch.randn(16, 128, width, requires_grad=True)
        gated = netdsl.loads(f"swiglu(glu_width({width}))", input_shape=x.shape)
        gelu = netdsl.loads(f"feed_forward({4 * width}, bias=False)", input_shape=x.shape)
        models = {"gelu": gelu.build(), "plain": gated.build(), "lean": gated.build(optimize=True)}
        timings = race({name: training_step(model, x) for name, model in models.items()}, rounds=9)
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
    options = parser.parse_args()
    chosen = options.cases or CASES
    named = [name.removeprefix("example:") for name in chosen if name not in CASES]
    if unknown := [name for name in named if name not in cases.CASES]:
        parser.error(f"there is no case {unknown[0]}")
    settings = Settings(options.rows, options.length, options.steps, None, options.device)
    settings = settings._replace(rows=4, length=96, steps=1, layers=1) if options.tiny else settings
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    if rows := [row for case in chosen if case in RACES for row in run_race(case, settings)]:
        headings = [
            "Case",
            "Contender",
            "Real tokens",
            "Step",
            "Speed-up",
            "Saved activations",
            "Peak memory",
        ]
        print_table("A training step with AdamW, beside transformers on random batches", headings, rows)
    for name, run in (("narrow", narrow_llamas), ("gated", gated_blocks)):
        if name in chosen:
            run()
    if named or "examples" in chosen:
        each_example(named or list(cases.CASES), 1 if options.tiny else 5)


if __name__ == "__main__":
    main()
