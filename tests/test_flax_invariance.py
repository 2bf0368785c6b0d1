"""Flax's layers on `linear` and `rms_norm`."""

import jax
import numpy as np
import pytest
from accuracy import normal
from flax import linen, nnx
from operations import assert_close

import oajax
import oajax.flax

X = normal(0, (2, 5, 16))


@pytest.fixture(autouse=True)
def as_flax_expects():
    with jax.default_matmul_precision("highest"), jax.numpy_rank_promotion("allow"):
        yield


def operations_in(layer, *arguments):
    return [call.operation for call in oajax.explain(layer, *arguments)]


def test_one_line_changes_a_whole_model_and_keeps_its_parameters():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.RMSNorm(16, scale_init=nnx.initializers.normal(1), rngs=rngs),
        nnx.MultiHeadAttention(2, 16, decode=False, rngs=rngs),
        nnx.Linear(16, 3, rngs=rngs),
    )

    def run():
        return nnx.value_and_grad(lambda model: (model(X) ** 2).sum())(model)

    before = run()
    assert oajax.flax.use_invariant_layers(model) is model
    assert operations_in(lambda x: model(x), X) == ["rms_norm", *["linear"] * 5]
    assert_close(run(), before)


def test_a_layer_without_an_invariant_form_is_named_and_nothing_changes():
    model = nnx.Sequential(nnx.Linear(16, 16, rngs=nnx.Rngs(0)), nnx.LayerNorm(16, rngs=nnx.Rngs(0)))
    with pytest.raises(ValueError, match=r"model\.layers\.1 is a LayerNorm"):
        oajax.flax.use_invariant_layers(model)
    assert operations_in(lambda x: model(x), X) == []


def test_linen_with_several_summed_axes():
    stock, ours = (linen.DenseGeneral((3, 2), (0, 2), dot_general=dot) for dot in (None, oajax.flax.dot_general))
    parameters = stock.init(jax.random.key(0), X)
    assert_close(ours.apply(parameters, X), stock.apply(parameters, X))


def test_what_the_kernels_cannot_do_is_refused():
    with pytest.raises(ValueError, match="no batch dimensions"):
        oajax.flax.dot_general(X, X, (((2,), (2,)), ((0,), (0,))))
    with pytest.raises(ValueError, match="the last axis alone"):
        oajax.flax.RMSNorm(16, reduction_axes=(1, 2), rngs=nnx.Rngs(0))(X)


@pytest.mark.parametrize(
    ("make", "linears"),
    [
        (lambda **options: oajax.flax.MoE(16, 8, 4, 2, **options), 1),
        (lambda **options: oajax.flax.Mamba3(16, d_state=8, head_dim=8, rank=2, **options), 4),
    ],
)
def test_our_layers_use_them_inside_the_context(make, linears):
    layer = make(implementation="cuda", rngs=nnx.Rngs(0))

    def run(x):
        return jax.tree.leaves(layer(x))[0]

    assert "linear" not in operations_in(run, X)
    outside = run(X)
    with oajax.batch_invariant():
        assert operations_in(run, X).count("linear") == linears
        assert_close(run(X), outside)
        np.testing.assert_array_equal(run(X[1:, :3]), run(X)[1:, :3])


@pytest.mark.filterwarnings("ignore::oajax.FallbackWarning")
def test_flaxs_own_attention_is_an_error_on_a_gpu():
    q = X.reshape(2, 5, 2, 8)
    with oajax.batch_invariant():
        traced = jax.jit(lambda q: oajax.flax.attention_fn(q, q, q, einsum_dot_general=jax.lax.dot_general)).trace(q)
    with pytest.raises(ValueError, match=r"attention_fn cannot run inside batch_invariant\(\): einsum_dot_general"):
        traced.lower(lowering_platforms=("cuda",))
