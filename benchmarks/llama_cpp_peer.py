"""llama.cpp as a peer, on a Llama checkpoint that is converted to Q8_0 here.

pip compiles it for this processor. conda-forge's build has no AVX, and so is no fair peer.
"""

from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import transformers
from measuring import scratch_folder
from torch import Tensor

ADVICE = "llama.cpp is left out; run `pip install llama-cpp-python gguf`, which compiles for some minutes"


def is_installed() -> bool:
    return bool(find_spec("llama_cpp") and find_spec("gguf"))


@cache
def q8_0_file(checkpoint: str) -> Path:
    """It has no tokenizer, as it is given ids."""
    import gguf

    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    config, path, kind = model.config, scratch_folder() / "model.gguf", gguf.GGMLQuantizationType.Q8_0
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for key, weight in model.named_parameters():
        name, weight = names.get_name(key, try_suffixes=[".weight"]), weight.detach()
        if "q_proj" in key or "k_proj" in key:
            # llama.cpp rotates neighbours, where transformers rotates the two halves of a head.
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        if weight.ndim == 1:
            writer.add_tensor(name, weight.numpy())
        else:
            writer.add_tensor(name, gguf.quantize(weight.numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _model(checkpoint: str, **settings: Any) -> Any:
    from llama_cpp import Llama

    threads, path = torch.get_num_threads(), str(q8_0_file(checkpoint))
    return Llama(path, n_ctx=512, n_threads=threads, n_threads_batch=threads, verbose=False, **settings)


def generator(checkpoint: str, flash_attention: bool, guesses: int) -> Callable[[Tensor, int], Tensor]:
    """Greedy decoding of one row. With `guesses`, it looks up so many tokens in the text so far."""
    from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

    draft = LlamaPromptLookupDecoding(num_pred_tokens=guesses) if guesses else None
    model = _model(checkpoint, flash_attn=flash_attention, draft_model=draft)

    def generate(ids: Tensor, count: int) -> Tensor:
        # Otherwise it would keep the last prompt's cache.
        model.reset()
        prompt = ids[0].tolist()
        return torch.tensor([[*prompt, *islice(model.generate(prompt, temp=0, repeat_penalty=1), count)]])

    return generate


def scorer(checkpoint: str) -> Callable[[Tensor], Tensor]:
    """It gives the logits at every position of one row."""
    model = _model(checkpoint, logits_all=True)

    def logits_of(ids: Tensor) -> Tensor:
        model.reset()
        model.eval(ids[0].tolist())
        return torch.tensor(model.scores[None, : ids.shape[1]])

    return logits_of
