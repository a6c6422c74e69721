"""The torch side: everything here may import torch, and `check` imports none of it."""
