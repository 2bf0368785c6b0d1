"""The accuracy rule notices what it exists to notice."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accuracy import assert_accurate, normal
from term_sizes import term_sizes


def test_an_error_in_small_rows_is_not_hidden_by_large_ones():
    x = (normal(0, (256, 8)) / np.arange(1, 257)[:, None]).astype(jnp.bfloat16)
    late = np.arange(256)[:, None] >= 192
    with pytest.raises(AssertionError, match=r"output, group \(3,\)"):
        assert_accurate(lambda x: jnp.where(late, 1.1 * x, x), lambda x: x, (x,))


def test_term_sizes_ignore_signs():
    function = jax.jit(lambda x: jnp.stack([3 * x[0] - x[1], -3 * x[0]]))
    (sizes,) = term_sizes(function, (jnp.ones(2),), jnp.array([3.0, 4.0]))
    np.testing.assert_allclose(sizes, [15, 3])
