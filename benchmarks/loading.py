"""From process start to GPT-2's first logits, beside `from_pretrained`. The first run downloads GPT-2."""

import sys

from huggingface_hub import snapshot_download
from measuring import EXAMPLES, netdsl_command, print_table, process, race, ratio, scratch_folder

NAME = "openai-community/gpt2"
PROGRAM = EXAMPLES / "gpt2.net"

MODELS = {
    "netdsl": f"import netdsl; model = netdsl.load({str(PROGRAM)!r}).build(weights=sys.argv[1]).eval()",
    "transformers": "from transformers import GPT2LMHeadModel as M; model = M.from_pretrained(sys.argv[1])",
}
# "The capital of France is" goes on with " the", which is token 262.
FIRST_LOGITS = """
with torch.inference_mode():
    out = model(torch.tensor([[464, 3139, 286, 4881, 318]]))
assert getattr(out, "logits", out)[0, -1].argmax() == 262
"""


def first_logits(folder: str) -> None:
    rows = []
    for label, source in (("a local folder", folder), ("its Hub name, already downloaded", NAME)):
        contenders = {
            name: process([sys.executable, "-c", f"import sys, torch\n{model}{FIRST_LOGITS}", source])
            for name, model in MODELS.items()
        }
        ours, theirs = race(contenders, rounds=5, least=0).values()
        rows.append([label, ours, theirs, ratio(theirs, ours)])
    headings = ["GPT-2 from", "netdsl", "`from_pretrained`", "Speed-up"]
    print_table("From process start to first logits", headings, rows)


def checking(folder: str) -> None:
    bare = scratch_folder() / "gpt2.net"
    bare.write_text(PROGRAM.read_text().partition("weights:")[0])
    commands = {
        "without its mapping": netdsl_command("check", bare),
        "with its mapping": netdsl_command("check", PROGRAM),
        "with `--weights` and a local folder": netdsl_command("check", PROGRAM, "--weights", folder),
    }
    timings = race({label: process(command) for label, command in commands.items()}, rounds=15, least=0)
    print_table("Checking GPT-2, whole process", ["`netdsl check`", "Time"], list(timings.items()))


if __name__ == "__main__":
    snapshot = snapshot_download(NAME, allow_patterns=["config.json", "model.safetensors"])
    first_logits(snapshot)
    checking(snapshot)
