"""Which query sees which key, on every small problem and with no kernel launch."""

import itertools
import os
import subprocess

import host
import numpy as np
from folders import SUPPORT

from oajax._runtime.source import KERNEL_ROOT
from oajax.reference.attention import has_padding


def test_the_kernels_spans_and_walks_match_a_brute_force_mask(tmp_path):
    source, program = SUPPORT / "kernels" / "visibility_sweep.cc", tmp_path / "sweep"
    flags = ["-std=c++20", "-O1", "-w", f"-I{host.HERE}/include", f"-I{KERNEL_ROOT}", "-include", "cuda_builtins.h"]
    subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", program], check=True)
    assert subprocess.run([program], capture_output=True, text=True).stdout == f"{35**2 * 18**2} cases\n"


def test_plans_expect_garbage_wherever_a_key_is_hidden_from_all():
    bounds = [None, *range(-5, 6)]
    for queries, keys, lowest, highest in itertools.product(range(1, 5), range(1, 5), bounds, bounds):
        distance = np.arange(keys) - np.arange(queries)[:, None]
        visible = (distance >= (-9 if lowest is None else lowest)) & (distance <= (9 if highest is None else highest))
        assert has_padding(queries, keys, (None, None), ((lowest, None), (highest, None))) != visible.any(0).all()
