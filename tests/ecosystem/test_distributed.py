"""Two gloo ranks on loopback. Every case is in ranks.py, so that they share one launch."""

import os
import socket
import subprocess
import sys
from pathlib import Path


def test_two_ranks_get_the_gradient_of_one_process(tmp_path):
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    settings = {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    done = subprocess.run(
        [*torchrun, "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "-m", "ecosystem.ranks", tmp_path],
        cwd=Path(__file__).parents[1],
        env=os.environ | settings,
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert done.returncode == 0, f"{done.stdout[-300:]}\n{done.stderr[-8000:]}"
    assert done.stdout.count("is done") == 2
    assert (tmp_path / "weights.pt").exists()
