"""Real text that every installation has: Python's language reference."""

import random
import re
from pydoc_data.topics import topics


def articles() -> list[str]:
    return [" ".join(text.split()[:2000]) for _, text in sorted(topics.items()) if len(text) > 4000]


def paragraphs() -> list[str]:
    """Those of prose, in a fixed random order."""
    parts = {" ".join(part.split()) for text in topics.values() for part in text.split("\n\n")}
    found = sorted(part for part in parts if re.fullmatch(r"[A-Z].{40,}\.", part))
    random.Random(0).shuffle(found)
    return found
