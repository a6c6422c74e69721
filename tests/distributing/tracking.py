"""The peak memory of one device as torch's own tracker sees it, on fake tensors and a fake process group."""

from contextlib import contextmanager, nullcontext
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools.fsdp2_mem_tracker import FSDPMemTracker
from torch.distributed._tools.mem_tracker import MemTracker
from torch.distributed.fsdp import FSDPModule
from torch.testing._internal.distributed.fake_pg import FakeStore

import netdsl

LLAMA = {"vocab": 128256, "kv_heads": 8, "tied": False}
LLAMA_8B = LLAMA | {"width": 4096, "hidden": 14336, "layers": 32, "heads": 32}
LLAMA_70B = LLAMA | {"width": 8192, "hidden": 28672, "layers": 80, "heads": 64}
LLAMA_405B = LLAMA | {"width": 16384, "hidden": 53248, "layers": 126, "heads": 128}


@contextmanager
def fake_group(devices):
    dist.init_process_group("fake", rank=0, world_size=devices, store=FakeStore())
    try:
        yield
    finally:
        dist.destroy_process_group()


def tracked_peak(network, layout, length, optimize=False, adapt=lambda model: model):
    """Of a step with Adam as it runs on a GPU, when the optimiser has its state."""
    with fake_group(layout.data * layout.tensor):
        model = adapt(network.build(device="meta", optimize=optimize))
        with patch("netdsl.runtime.distributing.shares.Values.fill"):
            netdsl.distribute(model, layout)
        # `optimize=True` saves no recipes for fake tensors.
        with nullcontext() if optimize else FakeTensorMode(allow_non_fake_inputs=True):
            model.to_empty(device="cpu")
            trained = [weight for weight in model.parameters() if weight.requires_grad]
            optimizer = torch.optim.AdamW(trained, foreach=True)
            # The first step also has DTensor try each operation on whole tensors, which are always fake.
            for weight in trained:
                weight.grad = torch.zeros_like(weight)
            optimizer.step()
            optimizer.zero_grad()
            ids = torch.zeros(layout.micro_batch, length, dtype=torch.int64)
            if layout.uses_fsdp:
                tracker = FSDPMemTracker(
                    next(x for x in model.modules() if isinstance(x, FSDPModule)), optimizer
                )
            else:
                tracker = MemTracker()
                tracker.track_external(model, optimizer)
                # It would hook each weight to label its gradient, but a running block has only views of them.
                tracker._track_module_params_and_buffers = lambda *_, **__: (0, 0)
            # The tracker's own hooks would stop the skipping.
            skipping = patch("netdsl.runtime.training.forward.is_as_built", lambda *_: layout.tensor == 1)
            with tracker, skipping:
                for _ in range(min(2, layout.accumulate)):
                    model(ids, labels=ids).backward()
                    tracker.reset_mod_stats()
                optimizer.step()
            return tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"]
