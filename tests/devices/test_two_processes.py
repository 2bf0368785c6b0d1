"""Two processes, joined by `jax.distributed` on the loopback address, beside one that has all their devices."""

import os
import re
import socket
import subprocess
import sys

import numpy as np
from folders import SUPPORT


def train(processes, cache):
    """Each process's losses."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(SUPPORT.parent), *sys.path])}
    environment |= {"OAJAX_CACHE_DIR": str(cache), "no_proxy": "127.0.0.1"}
    command = [sys.executable, SUPPORT / "train_on_shards.py", address, str(processes)]
    started = [
        subprocess.Popen([*command, str(index)], env=environment, stdout=subprocess.PIPE, text=True)
        for index in range(processes)
    ]
    printed = [process.communicate()[0] for process in started]  # Each stops by itself, at worst after its limit.
    assert [process.returncode for process in started] == [0] * processes
    return [list(map(float, re.findall(r"loss (\S+)", text))) for text in printed]


def test_two_processes_train_as_one_does(tmp_path):
    (first, second), (alone,) = train(2, tmp_path), train(1, tmp_path)
    assert first == second and len(first) == 4 and first[-1] < 0.8 * first[0]
    np.testing.assert_allclose(first, alone, rtol=1e-5)
    assert [path.suffix for path in tmp_path.iterdir()] == [".kernel"]
