"""Checks what an installed oajax does on a CPU, and what it lowers to for an H100.

tests/support/installs.sh runs it.
"""

import sys
import warnings

import jax
import numpy as np

import oajax

expected, words = sys.argv[1:]
assert "site-packages" in oajax.__file__
np.testing.assert_allclose(oajax.softmax(np.zeros(4, "f4")), 0.25)

x = jax.ShapeDtypeStruct((4, 1024, 8, 128), "bfloat16")
gradient = jax.jit(jax.grad(lambda x: oajax.dot_product_attention(x, x, x, is_causal=True).sum()))
with oajax.plan_for("sm_90"), warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    text = gradient.trace(x).lower(lowering_platforms=("cuda",)).as_text()
fallbacks = [str(warning.message) for warning in caught if warning.category is oajax.FallbackWarning]

if expected == "kernels":
    assert not fallbacks and "oajax_attention_hopper_backward" in text, fallbacks
    assert words == f"NVRTC {oajax.status().nvrtc}"
else:
    assert "oajax_launch" not in text and words in fallbacks[0], fallbacks
