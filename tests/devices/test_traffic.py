"""What XLA's GPU compiler sends between four H100s, for a result and its gradient. docs/scaling.md has the formulas."""

import importlib.util
import json
import os
import subprocess
import sys

import pytest
from absent_h100s import CLASSES, DIM, EXPERTS, HEADS, HIDDEN, KEY_HEADS, TOKENS, WIDTH
from folders import SUPPORT

DEVICES, FLOAT32 = 4, 4
OWN = TOKENS // DEVICES
QUERIES, KEYS_AND_VALUES, ROWS = OWN * HEADS * DIM * 2, 2 * OWN * KEY_HEADS * DIM * 2, OWN * WIDTH * 2
ROUTES = OWN * 2 * FLOAT32  # the weights, or the indices


def round_the_ring(hops):
    """Keys and values in both passes, and their float32 gradients, which take one more hop to get home."""
    return 2 * hops * KEYS_AND_VALUES + (hops + 1) * 2 * KEYS_AND_VALUES


RINGS = {
    "ring": round_the_ring(DEVICES - 1),
    "causal ring": round_the_ring(DEVICES - 1) + 2 * QUERIES + 2 * KEYS_AND_VALUES,
    "window": round_the_ring(1),
}
TRAFFIC = {
    "queries": {"all-gather": DEVICES * KEYS_AND_VALUES, "reduce-scatter": KEYS_AND_VALUES},
    "logits": {"all-gather": TOKENS * DEVICES * 3 * FLOAT32},
    "head": {"all-gather": TOKENS * DEVICES * 3 * FLOAT32, "all-reduce": TOKENS * WIDTH * FLOAT32},
    "token loss": {"all-gather": TOKENS * DEVICES * 5 * FLOAT32, "all-reduce": TOKENS * WIDTH * FLOAT32},
    "sample": {"all-to-all": 32 * CLASSES * 2 // DEVICES, "all-gather": 32 * (1 + DEVICES * 3) * FLOAT32},
    "experts": {
        "all-gather": DEVICES * (ROWS + 2 * ROUTES),
        "all-to-all": 2 * DEVICES * ROWS,
        "reduce-scatter": ROWS + ROUTES,
    },
    "tokens on an Auto mesh": {"all-reduce": EXPERTS * 3 * WIDTH * HIDDEN * 2},
}


@pytest.fixture(scope="module")
def compiled():
    if importlib.util.find_spec("jax_cuda13_plugin") is None:
        pytest.skip("needs JAX's CUDA plugin, which `make test-newest` installs")
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": str(SUPPORT.parent)}
    return json.loads(subprocess.check_output([sys.executable, SUPPORT / "absent_h100s.py"], env=environment))


def test_the_collectives_and_their_bytes(compiled):
    assert {name: compiled[name]["traffic"] for name in TRAFFIC} == TRAFFIC


@pytest.mark.parametrize("name", RINGS)
def test_a_ring_only_permutes(compiled, name):
    """XLA may send the gradients in 16 bits on their first hop and on their last."""
    assert compiled[name]["traffic"] in [{"collective-permute": RINGS[name] - x * KEYS_AND_VALUES} for x in range(3)]


def test_memory_on_a_device_does_not_grow_with_the_ring(compiled):
    assert compiled["causal ring of eight"]["temporaries"] <= compiled["causal ring"]["temporaries"] + 1024
