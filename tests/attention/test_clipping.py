"""Beyond the distances at which a `score_fn` clips, a whole tile shares one."""

import jax.numpy as jnp
import numpy as np
import pytest
from accuracy import normal
from attention_cases import check_functions, random_qkv

from oajax._ops.attention.masking.clipping import FAR, clipped_distances
from oajax._ops.attention.masking.functions import PairDomain


@pytest.mark.parametrize(
    ("of_positions", "expected"),
    [
        (lambda i, j: jnp.clip(i - j, 0, 127), (-127, 0)),
        (lambda i, j: jnp.clip(j - i, -5, 9) + 5, (-5, 9)),
        (lambda i, j: jnp.clip(i - j + 16, 0, 31), (-15, 16)),
        (lambda i, j: jnp.maximum(-(jnp.minimum(j - i, 7) + 2), -20), (-FAR, 7)),
        (lambda i, j: jnp.minimum(i - j, 3) + j, (-3, FAR)),
        (lambda i, j: jnp.clip(i - j, 0, 9) + (i - j), (-FAR, FAR)),
        (lambda i, j: jnp.clip((i - j) % 50, 0, 9), (-FAR, FAR)),
        (lambda i, j: jnp.clip(j - i + (2**31 - 5), 0, 9), (-FAR, FAR)),
        (lambda i, j: jnp.minimum(j - i, j), (-FAR, FAR)),
        (lambda i, j: j, (-FAR, FAR)),
    ],
)
def test_the_distances_at_which_a_function_clips(of_positions, expected):
    domain = PairDomain(jnp.zeros((4, 1, 8)), 4, 0)
    program = domain.check("score_fn", lambda s, b, n, i, j: s + of_positions(i, j).astype(s.dtype))
    assert clipped_distances(domain.translate(program)[0].program) == expected


# A warp's tile ends at a distance of 1 or -1, plus a multiple of 16. These bounds lie on such an end, and just past it.
@pytest.mark.parametrize(
    ("reach", "dim", "key_heads", "dtype"),
    [(17, 128, 2, "bfloat16"), (18, 40, 1, "float16"), (66, 160, 2, "bfloat16")],
)
@pytest.mark.usefixtures("each_tier", "large_attention")
def test_tiles_on_both_sides_of_the_bounds(reach, dim, key_heads, dtype):
    def functions_of(table, of_keys):
        return {"score_fn": lambda s, b, n, i, j: s + table[n, jnp.clip(j - i, -reach, reach) + reach] * of_keys[j]}

    arrays = {"table": normal(3, (2, 2 * reach + 1), scale=2), "of_keys": np.linspace(0.5, 1, 270, dtype="f4")}
    check_functions(random_qkv(260, 270, 2, key_heads, dim, batch=(), dtype=dtype), arrays, functions_of)
