"""The planner's estimate of a portable kernel's shared memory, beside what the kernel declares."""

import host
import jax
import pytest
from accuracy import with_gradients
from attention_cases import attention
from thresholds import planned_launches

from oajax._ops.attention.planning import tiles
from oajax._runtime import source


@pytest.mark.usefixtures("host_executor", "portable_tier", "large_attention")
@pytest.mark.parametrize(
    ("keys", "dim", "dtype", "has_bias"),
    [(64, 72, "bfloat16", False), (200, 256, "float32", True), (600, 128, "float16", True)],
    ids=["one tile", "two kernels", "fused"],
)
def test_the_estimate_is_an_upper_bound(keys, dim, dtype, has_bias, monkeypatch):
    estimates, estimate = {}, tiles.shared_bytes

    def remember(problem, tile, *parts):
        estimates[tile.warps, tile.rows, tile.keys] = size = estimate(problem, tile, *parts)
        return size

    monkeypatch.setattr(tiles, "shared_bytes", remember)
    shapes = [(600, 1, dim), (keys, 1, dim), (keys, 1, dim), *[(600, keys)] * has_bias]
    inputs = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
    launches = planned_launches(with_gradients(attention), inputs, inputs[0])
    tiled = [launch for launch in launches if "kKeys" in launch.config and "postprocess" not in launch.file]
    assert len(tiled) >= 2
    for launch in tiled:
        declared = host.compile_kernel(source.generate(launch), None).shared_bytes
        estimated = estimates[launch.config["kWarps"], launch.config["kRows"], launch.config["kKeys"]]
        assert declared <= estimated, launch.struct
