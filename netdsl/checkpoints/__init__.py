"""Checkpoints as headers and keys. Nothing here imports torch.

`sources` finds a checkpoint's files. `fit` decides which stored tensor fills which weight under one mapping,
and `choosing` picks the mapping. `config_check` and `program_check` then make sure that the network computes
what the checkpoint's model did. `runtime/weights` moves the values.
"""
