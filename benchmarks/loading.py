"""From process start to first logits, beside `transformers`. The first run downloads two models."""

import compileall
import sys

from huggingface_hub import snapshot_download
from measuring import EXAMPLES, netdsl_command, print_table, process, race, ratio, scratch_folder

GPT2, SMOLLM = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
PROGRAM = EXAMPLES / "gpt2.net"

LOADS = {
    "netdsl": "import netdsl; model = netdsl.from_pretrained(sys.argv[1], dtype=torch.{dtype})",
    "transformers": "from transformers import AutoModelForCausalLM as Auto\n"
    "model = Auto.from_pretrained(sys.argv[1], dtype=torch.{dtype})",
}
#: "The capital of France is" in each model's tokens, and the token that it goes on with.
PROMPTS = {GPT2: ([464, 3139, 286, 4881, 318], 262), SMOLLM: ([504, 3575, 282, 4649, 314], 7042)}
FIRST_LOGITS = """
with torch.inference_mode():
    out = model(torch.tensor([{}]))
assert getattr(out, "logits", out)[0, -1].argmax() == {}
"""


def first_logits(folders: dict[str, str], rounds: int = 3) -> None:
    cases = {
        "GPT-2, from a folder": (GPT2, folders[GPT2], "float32"),
        "GPT-2, by its Hub name, already downloaded": (GPT2, GPT2, "float32"),
        "SmolLM2-135M in float32, from a folder": (SMOLLM, folders[SMOLLM], "float32"),
    }
    rows = []
    for label, (name, source, dtype) in cases.items():
        scripts = {
            library: f"import sys, torch\n{load.format(dtype=dtype)}{FIRST_LOGITS.format(*PROMPTS[name])}"
            for library, load in LOADS.items()
        }
        contenders = {key: process([sys.executable, "-c", script, source]) for key, script in scripts.items()}
        ours, theirs = race(contenders, rounds=rounds, least=0).values()
        rows.append([label, ours, theirs, ratio(theirs, ours)])
    headings = ["`from_pretrained` of", "netdsl", "`transformers`", "Speed-up"]
    print_table("From process start to first logits", headings, rows)


def checking(folder: str) -> None:
    bare = scratch_folder() / "gpt2.net"
    bare.write_text(PROGRAM.read_text().partition("config:")[0])
    commands = {
        "without its config and mapping": netdsl_command("check", bare),
        "with them": netdsl_command("check", PROGRAM),
        "with `--weights` and a local folder": netdsl_command("check", PROGRAM, "--weights", folder),
    }
    timings = race({label: process(command) for label, command in commands.items()}, rounds=15, least=0)
    print_table("Checking GPT-2, whole process", ["`netdsl check`", "Time"], list(timings.items()))


if __name__ == "__main__":
    # pip has compiled `transformers`, and an editable install may have no bytecode.
    for package in ("netdsl", "ops", "grammar"):
        compileall.compile_dir(EXAMPLES.parent / package, quiet=1)
    files = ["config.json", "model.safetensors"]
    snapshots = {name: snapshot_download(name, allow_patterns=files) for name in PROMPTS}
    first_logits(snapshots)
    checking(snapshots[GPT2])
