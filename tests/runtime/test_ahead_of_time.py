"""The architecture that kernels are compiled for, and what XLA's GPU compiler does with our calls."""

import importlib.util
import json
import os
import subprocess
import sys
import types

import pytest
from folders import SUPPORT
from operations import OPERATIONS

from oajax._runtime import target
from oajax._runtime.architecture import Architecture
from oajax._runtime.target import Target


@pytest.fixture(scope="module")
def for_an_absent_h100():
    if importlib.util.find_spec("jax_cuda13_plugin") is None:
        pytest.skip("needs JAX's CUDA plugin, which `make test-newest` installs")
    script, environment = SUPPORT / "absent_h100.py", os.environ | {"JAX_PLATFORMS": "cpu"}
    return json.loads(subprocess.check_output([sys.executable, script], env=environment))


def test_no_operation_writes_straight_into_the_slice_that_it_reads(for_an_absent_h100):
    assert for_an_absent_h100["fused"] == dict.fromkeys([*OPERATIONS, "scanned head"], 0)


def test_xla_keeps_little_more_than_the_pre_activations_of_each_expert_layer(for_an_absent_h100):
    (one, two), pre_activations = for_an_absent_h100["experts"], 16384 * 8 * 1536 * 2 / 2**30
    assert two - one < 1.25 * pre_activations  # with the layer's input


def test_xla_holds_one_chunk_of_logits_and_no_copy_of_tied_embeddings(for_an_absent_h100):
    assert for_an_absent_h100["head"] < 2.2


def test_the_serving_loop_copies_no_weights_and_no_cache(for_an_absent_h100):
    assert for_an_absent_h100["decoding"] < 1


def test_eight_bits_stay_in_place_and_a_gradient_keeps_no_copy(for_an_absent_h100):
    of_decoding, of_training = for_an_absent_h100["eight bits"]
    assert of_decoding < 1 / 32  # the size of the scales
    assert of_training < 3


def test_all_layers_share_the_tiles_of_flat_queries(for_an_absent_h100):
    assert for_an_absent_h100["flat"] <= 3  # our call, and the copies in and out


def test_the_cubins_are_for_the_compile_target(for_an_absent_h100):
    assert for_an_absent_h100["architectures"] == ["sm_90a"]


def cards(*capabilities):
    return [types.SimpleNamespace(compute_capability=capability) for capability in capabilities]


def test_the_compile_target_comes_first_then_the_local_gpu_then_sm_80(monkeypatch):
    monkeypatch.setattr(target, "local_architectures", lambda: frozenset({Architecture(89)}))
    assert Target(None, None).on(cards("9.0", "9.0")).compiled == Architecture(90)
    assert Target(None, None).on([]).compiled == Architecture(89)
    monkeypatch.setattr(target, "local_architectures", frozenset)
    assert Target(None, None).on([]).compiled == Architecture(80)


def test_cards_that_differ_are_an_error_unless_one_is_named():
    with pytest.raises(ValueError, match=r"sm_86 and sm_90a.*CUDA_VISIBLE_DEVICES"):
        Target(None, None).on(cards("9.0", "8.6"))
    assert Target(None, Architecture(86)).on(cards("9.0", "8.6")).compiled == Architecture(86)
