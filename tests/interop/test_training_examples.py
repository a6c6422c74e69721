"""The training scripts in examples/ learn, alone and on two processes."""

import os
import re
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch.distributed as dist

EXAMPLES = Path(__file__).parents[2] / "examples"
DISTRIBUTED = [str(EXAMPLES / "train_distributed.py"), "--device", "cpu", "--steps", "8"]


def run_here(monkeypatch, capsys, *words):
    monkeypatch.setattr(sys, "argv", list(words))
    runpy.run_path(words[0], run_name="__main__")
    return capsys.readouterr().out


def losses(text):
    return [float(loss) for loss in re.findall(r"loss (\S+)", text)]


def test_the_small_gpt2_learns_to_reverse_lists(monkeypatch, capsys):
    text = run_here(monkeypatch, capsys, str(EXAMPLES / "train.py"))
    assert losses(text)[-1] < losses(text)[0] / 10
    assert int(re.search(r"(\d+)% of 500 new lists", text)[1]) >= 85


def test_two_processes_give_the_losses_of_one(monkeypatch, capsys):
    alone = losses(run_here(monkeypatch, capsys, *DISTRIBUTED))
    assert alone[-1] < 0.8 * alone[0]
    # torchrun's own store listens on every interface. So this plays its part, with a store on loopback.
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    environment = os.environ | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(store.port),
        "WORLD_SIZE": "2",
        "TORCHELASTIC_RUN_ID": "test",
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "GLOO_SOCKET_IFNAME": next(name for _, name in socket.if_nameindex() if name.startswith("lo")),
        "OMP_NUM_THREADS": "1",
    }
    command = [sys.executable, *DISTRIBUTED]
    workers = [
        subprocess.Popen(command, env=environment | {"RANK": rank}, stdout=subprocess.PIPE, text=True)
        for rank in "01"
    ]
    try:
        first, second = (worker.communicate(timeout=300)[0] for worker in workers)
    finally:
        for worker in workers:
            worker.kill()
    assert [worker.returncode for worker in workers] == [0, 0]
    assert losses(first) == pytest.approx(alone, abs=1e-4)
    assert not losses(second)
