"""Where a pretrained model came from: its config, and the files beside it."""

import os
from pathlib import Path
from typing import NamedTuple

from netdsl.checkpoints.sources import Location
from netdsl.evaluator.config_spellings import Config

TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.txt", "vocab.json", "merges.txt", "normalizer.json"),
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "tekken.json"),
    *("chat_template.jinja", "chat_template.json"),
)
#: The files that `transformers` keeps beside a model for its tokenizer, its processor and `generate`.
COMPANIONS = (*TOKENIZER_FILES, "preprocessor_config.json", "processor_config.json", "generation_config.json")


class Pretrained(NamedTuple):
    #: Its `config.json`, as it was.
    config: Config
    #: An absolute folder, or `hf://owner/name@commit`.
    source: str

    def companions(self) -> list[Path]:
        """The files of its tokenizer and the like. Those on the Hub are fetched now."""
        if not self.source.startswith("hf://") and not os.path.isdir(self.source):
            return []
        return list(map(Path, Location(self.source).beside(COMPANIONS)))
