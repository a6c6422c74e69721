"""`distribute` on two and four gloo processes, against one. The cases are in worker.py."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import netdsl

WORKER = str(Path(__file__).with_name("worker.py"))


@pytest.mark.parametrize("processes", [2, 4])
def test_every_case(processes, tmp_path):
    """One test for each group, which is costly to start."""
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    workers = [
        subprocess.Popen([sys.executable, WORKER, tmp_path, str(rank), str(processes)], env=environment)
        for rank in range(processes)
    ]
    try:
        statuses = [worker.wait(timeout=600) for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    for rank in range(processes):
        outcomes = json.loads((tmp_path / f"{rank}.json").read_text())
        failures = [f"{name}, in process {rank}: {error}" for name, error in outcomes.items() if error]
        assert not failures, "\n".join(failures)
    assert statuses == [0] * processes


def test_without_a_group_there_is_a_clear_error():
    with pytest.raises(RuntimeError, match="init_process_group"):
        netdsl.distribute(netdsl.loads("input: [B, 4]\nlinear(4)").build())
