"""What `optimize=True` adds to a model that netdsl runs: it skips the work that cannot reach an output."""
