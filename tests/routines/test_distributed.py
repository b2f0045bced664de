import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="it names Linux's loopback interface")
def test_the_optimizers_under_ddp_fsdp2_and_distributed_checkpoints(tmp_path):
    def run(rank):
        command = [
            sys.executable,
            Path(__file__).with_name("two_processes.py"),
            str(rank),
            tmp_path,
        ]
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(run, range(2))
    assert (first.returncode, second.returncode) == (0, 0), (
        first.stdout + first.stderr + second.stderr
    )
    assert len(first.stdout.splitlines()) == 15
