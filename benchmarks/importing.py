"""`netdsl import` of models of `transformers` from their configs, as whole processes."""

import sys
import time

import transformers as hf
from measuring import peak_memory, print_table, scratch_folder

LLAMA_70B = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "vocab_size": 128256}
CONFIGS = {
    "ResNet-50": hf.ResNetConfig(architectures=["ResNetForImageClassification"]),
    "Llama 70B": hf.LlamaConfig(
        architectures=["LlamaForCausalLM"], num_attention_heads=64, num_key_value_heads=8, **LLAMA_70B
    ),
}


def main() -> None:
    rows = []
    for name, config in CONFIGS.items():
        config.save_pretrained(folder := scratch_folder() / config.model_type)
        path, start = folder / "model.net", time.perf_counter()
        memory = peak_memory([sys.executable, "-m", "netdsl", "import", str(folder), "-o", str(path)])
        seconds = time.perf_counter() - start
        rows.append([name, f"{seconds:.0f} s", memory, sum(map(bool, path.read_text().splitlines()))])
    print_table("Importing from a config", ["Model", "Time", "Peak memory", "Lines"], rows)


if __name__ == "__main__":
    main()
