"""A NaN or an infinity stays within its document."""

import functools
import itertools

import jax
import numpy as np
import pytest
from accuracy import cotangent_like, cpu_program, with_gradients
from mamba3_cases import bind, mamba3, random_inputs, random_state

import oajax
from oajax import reference

# Documents start within a chunk, at its edge, and one token apart. The second sequence never has a fault.
DOCUMENTS = np.repeat(np.arange(5), [21, 1, 10, 32, 11])
OPTIONS = {"segment_ids": DOCUMENTS % 2, "lengths": np.array([70, 9]), "return_state": True}
SIZES = {"whole": {"rank": 4}, "split": {"rank": 1, "groups": 2, "angle_heads": 1, "options": ()}}


def arguments(sizes):
    inputs = random_inputs(len(DOCUMENTS), state=64, dim=64, angles=16, **SIZES[sizes])
    return (inputs | {"initial_state": random_state(inputs)},), (cotangent_like(inputs["v"]), random_state(inputs))


def each_fault(sizes):
    """Yields the arguments with one value spoiled, its name, and the token that it belongs to."""
    given, random = arguments(sizes), np.random.default_rng(0)
    tokens = itertools.cycle([22, 40, 0, 21, 64, 31, 69, 20, 32, 63, 25])
    for path, array in jax.tree.leaves_with_path(given):
        name = jax.tree_util.keystr(path)
        has_tokens = array.shape[1:2] == DOCUMENTS.shape
        value = np.inf if has_tokens and sizes == "split" else np.nan
        if "weights" not in name:
            token = next(tokens) if has_tokens else 0 if "initial" in name else 69
            index = (0, *[token] * has_tokens, *random.integers(array.shape[1 + has_tokens :]))
            before, array[index] = array[index], value
            yield given, f"{value} in {name} at {token}", token
            array[index] = before


def results_of(run, sizes):
    """Without a fault, and with each."""

    def in_float32(given):
        return jax.tree.map(lambda x: np.array(x, "f4"), run(*given))

    return in_float32(arguments(sizes)), [in_float32(given) for given, *_ in each_fault(sizes)]


@functools.cache
def results_of_the_reference(sizes):
    return results_of(cpu_program(with_gradients(bind(reference.mamba3_mimo, **OPTIONS))), sizes)


@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize("form", ["portable_tier", "hopper_tier", "xla", "reference"])
def test_a_fault_in_any_input_or_cotangent(form, sizes, request, tune):
    if form.endswith("tier"):
        request.getfixturevalue(form)
    if sizes == "split":
        tune(scan_split_tokens=32)
    function = bind(mamba3, implementation="xla" if form == "xla" else "cuda", **OPTIONS)
    definition = results_of_the_reference(sizes)
    clean, faulty = definition if form == "reference" else results_of(jax.jit(with_gradients(function)), sizes)

    for (_, fault, token), ours, theirs in zip(each_fault(sizes), faulty, definition[1], strict=True):
        is_other = np.stack([DOCUMENTS[token] != DOCUMENTS, np.ones(len(DOCUMENTS), bool)])
        leaves = zip(jax.tree.leaves_with_path(ours), jax.tree.leaves(theirs), jax.tree.leaves(clean), strict=True)
        for (path, got), truth, without in leaves:
            label, is_finite = f"{jax.tree_util.keystr(path)} with {fault}", np.isfinite(got)
            assert np.isfinite(truth[is_finite]).all(), label
            if "weights" in label:
                continue
            tolerance = 0.02 * np.abs(without).max()
            others = is_other if got.shape[1:2] == DOCUMENTS.shape else is_other[:, 69 if path[0].idx == 0 else 0]
            np.testing.assert_allclose(got[others], without[others], atol=tolerance, equal_nan=False, err_msg=label)
            np.testing.assert_allclose(got[is_finite], truth[is_finite], atol=tolerance, err_msg=label)
        if sizes == "whole" and "'z'" not in fault:  # The norm spreads it over a head.
            np.testing.assert_array_equal(np.isnan(ours[0][0]), np.isnan(theirs[0][0]), fault)


@pytest.mark.parametrize("implementation", ["cuda", "xla"])
def test_a_nan_in_a_tangent_stays_in_its_document(implementation):
    inputs, ids = random_inputs(9, dtype="float32"), np.arange(9) // 4
    direction = inputs | {"v": np.where((np.arange(9) == 5)[:, None, None], np.nan, inputs["v"])}
    ours, theirs = (
        jax.jit(lambda x, t, f=f: jax.jvp(bind(f, segment_ids=ids), (x,), (t,))[1])
        for f in (functools.partial(oajax.mamba3_mimo, implementation=implementation), reference.mamba3_mimo)
    )
    expected = np.where(np.isin(np.arange(9), [5, 6, 7])[:, None, None], np.nan, theirs(inputs, inputs))
    np.testing.assert_allclose(ours(inputs, direction), expected, atol=0.01 * np.nanmax(np.abs(expected)))
