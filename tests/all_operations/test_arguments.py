"""What all operations share in their arguments: numbers in any spelling, warnings, short errors and settings."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accuracy import normal
from attention_cases import attention, ramp, random_qkv
from flax import nnx
from mamba3_cases import random_inputs

import oajax
import oajax.flax
from oajax import reference
from oajax._runtime import current_target

QKV, X, LABELS = random_qkv(6, 9, dim=8), normal(0, (6, 8)), np.arange(6)
LOSS = {"softcap": 2.5, "z_loss": 0.125, "label_smoothing": 0.25, "temperature": 0.625, "return_entropy": True}
ATTENTION = {"scale": 0.375, "softcap": 2.5, "local_window_size": (3, 1)}
# Each float fits bfloat16.
CALLS = {
    "dot_product_attention": (
        lambda f, **options: f(*QKV, dropout_rng=jax.random.key(0), **options),
        ATTENTION
        | {"query_offset": 2, "dropout_rate": 0.25}
        | {"is_causal": True, "broadcast_dropout": True, "return_residual": True},
    ),
    "paged_attention": (
        lambda f, **options: f(QKV[0], QKV[1], None, np.array([[0], [1]]), np.array([9, 7]), **options),
        ATTENTION | {"value_dim": 4},
    ),
    "softmax": (lambda f, **options: f(X, **options), {"axis": 0}),
    "log_softmax": (lambda f, **options: f(X, **options), {"axis": (0, -1)}),
    "masked_softmax": (lambda f, **options: f(X, **options), {"scale": 0.375, "is_causal": True}),
    "softmax_cross_entropy": (lambda f, **options: f(X, LABELS, **options), LOSS),
    "linear_cross_entropy": (lambda f, **options: f(X, X.T, LABELS, **options), LOSS),
    "linear_token_loss": (
        lambda f, **options: f(lambda log_prob, entropy, _: log_prob * entropy, X, X.T, LABELS, **options),
        {"softcap": 2.5, "temperature": 0.625, "has_aux": False},
    ),
    "rms_norm": (lambda f, **options: f(X, **options), {"eps": 0.125}),
    "moe_route": (
        lambda f, **options: f(X, **options),
        {"k": 2, "groups": 4, "top_groups": 2, "normalize": False, "scale": 2.5},
    ),
    "moe_plan": (lambda f, **options: f(LABELS.reshape(3, 2), **options), {"num_experts": 4}),
    "mamba3_mimo": (lambda f, **options: f(**random_inputs(4), **options), {"eps": 0.125, "return_state": True}),
}
SPELLINGS = [
    lambda x: np.asarray(x)[()],
    np.asarray,
    jnp.asarray,
    lambda x: (
        np.asarray(x, jnp.bfloat16)[()] if isinstance(x, float) else np.asarray(x, "i1" if type(x) is int else "?")
    ),
]


def program_of(function, *arguments, **options):
    return jax.jit(lambda *xs: function(*xs, **options)).trace(*arguments).lower(lowering_platforms=("cpu",)).as_text()


@pytest.mark.parametrize("module", [oajax, reference], ids=["oajax", "reference"])
@pytest.mark.parametrize("name", CALLS)
def test_every_spelling_of_a_number_gives_the_same_program(module, name):
    run, options = CALLS[name]
    run = functools.partial(run, getattr(module, name))
    for spell in SPELLINGS:
        spelled = jax.tree.map(spell, options)
        if module is reference and "attention" in name:  # Its programs differ, since it takes arrays as they are.
            results = (jax.jit(functools.partial(run, **given))() for given in (spelled, options))
            jax.tree.map(functools.partial(np.testing.assert_array_equal, strict=True), *results)
        else:
            assert program_of(run, **spelled) == program_of(run, **options)


@pytest.mark.usefixtures("hopper_tier")
def test_a_scale_from_jnp_has_the_tier_and_the_program_of_a_float():
    qkv = [jax.ShapeDtypeStruct((4, 4096, 16, 128), jnp.bfloat16)] * 3
    scales = [None, 128**-0.5, np.float32(128**-0.5), jnp.float32(128**-0.5)]
    assert len({program_of(oajax.dot_product_attention, *qkv, scale=scale) for scale in scales}) == 1
    (call,) = oajax.explain(functools.partial(oajax.dot_product_attention, scale=1 / jnp.sqrt(128)), *qkv)
    assert call.tier == "hopper"


@pytest.mark.parametrize("module", [oajax, reference], ids=["oajax", "reference"])
def test_only_float64_tells_a_float_from_its_rounding(module):
    attend = functools.partial(module.dot_product_attention, **({"implementation": "xla"} if module is oajax else {}))
    with jax.enable_x64():
        for dtype in ("f4", "f8"):
            q, k, v = (x.astype(dtype) for x in QKV)
            exact, rounded = (attend(q, k, v, scale=scale) for scale in (0.3, np.float32(0.3)))
            assert (exact == rounded).all() == (dtype == "f4")
        np.testing.assert_allclose(exact, attend(0.3 * q, k, v, scale=1), rtol=1e-11)
    exact, rounded = (reference.softmax_cross_entropy(X, LABELS, label_smoothing=s) for s in (0.9, np.float32(0.9)))
    np.testing.assert_array_equal(exact, rounded)


def test_a_scale_under_an_eager_gradient_is_not_taken_for_a_number():
    gradients = (jax.grad(lambda s, m=m: m.masked_softmax(X, scale=s)[0, 0])(0.5) for m in (oajax, reference))
    np.testing.assert_allclose(*gradients, rtol=1e-5)


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (oajax.flax.MoE, {"d_model": 8, "d_hidden": 4, "num_experts": 4, "k": 2, "scale": 2.5, "normalize": False}),
        (oajax.flax.Mamba3, {"d_model": 8, "d_state": 8, "head_dim": 8, "rank": 2, "rope_fraction": 0.5, "norm": True}),
        (oajax.flax.RMSNorm, {"num_features": 8, "epsilon": 0.125}),
        (lambda **options: oajax.flax.use_invariant_layers(nnx.RMSNorm(8, **options)), {"epsilon": 0.125}),
    ],
)
def test_layers_keep_a_number_out_of_their_state(make, options):
    def program(options):
        graph, state = nnx.split(make(**options, rngs=nnx.Rngs(0)))
        return program_of(lambda state: nnx.merge(graph, state)(X), state)

    assert {program(jax.tree.map(spell, options)) for spell in SPELLINGS} == {program(options)}


@pytest.mark.parametrize("spell", [np.asarray, jnp.asarray])
def test_an_eager_loop_neither_compiles_nor_reads_its_positions(spell, monkeypatch, caplog):
    qkv = ramp(1, 9)

    def step(position):
        return attention(
            *qkv, is_causal=True, query_offset=spell(position), local_window_size=(spell(position // 2), 0)
        )

    step(0)
    with monkeypatch.context() as patch, jax.log_compiles():
        patch.delattr(jax, "device_get")
        outs = [step(position) for position in (2, 4, 6)]
    assert "Compiling" not in caplog.text
    np.testing.assert_allclose(np.array(outs)[:, 0, 0, 0, 0], [2.5, 4, 5.5], rtol=1e-3)


@pytest.mark.usefixtures("each_tier")
def test_an_offset_in_an_array_is_split_as_a_static_one():
    """These heads alone fill the GPU. A sequence with an offset of its own may still need splits."""
    qkv = [jax.ShapeDtypeStruct((32, length, 32, 64), jnp.bfloat16) for length in (1, 32768, 32768)]

    def is_split(offset):
        (call,) = oajax.explain(oajax.dot_product_attention, *qkv, is_causal=True, query_offset=offset)
        return "oajax_attention_merge_splits" in call.kernels

    assert [is_split(offset) for offset in (30000, jnp.int32(30000), np.full(32, 30000))] == [False, False, True]


def warnings_of(function, *arguments, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        jax.eval_shape(functools.partial(function, **options), *arguments)
    assert all(warning.filename == __file__ and warning.category is UserWarning for warning in caught)
    return [str(warning.message) for warning in caught]


@pytest.mark.parametrize(
    ("sizes", "options", "message"),
    [
        ((4, 4), {"local_window_size": (2, -1)}, "local_window_size=(2, -1) has a side of -1"),
        ((4, 4), {"local_window_size": (-1, None)}, "local_window_size=(-1, None) has a side of -1"),
        ((4, 4), {"local_window_size": (None, jnp.int32(-1))}, "local_window_size=(None, -1) has a side of -1"),
        ((4, 4), {"local_window_size": -1}, "local_window_size=(-1, -1) hides every key"),
        ((4, 4), {"local_window_size": (3, -2)}, None),
        ((4, 4), {"local_window_size": (0, 0)}, None),
        ((1, 2), {"is_causal": True}, "query_offset=0"),
        ((1, 2), {"is_causal": True, "query_offset": np.int32(0)}, "query_offset=0"),
        ((1, 2), {"is_causal": True, "query_offset": 1}, None),
        ((1, 2), {"is_causal": True, "query_offset": np.zeros(1, int)}, None),
        ((1, 2), {}, None),
        ((1, 1), {"is_causal": True}, None),
        ((2, 3), {"is_causal": True}, None),
    ],
)
def test_likely_mistakes_draw_one_warning_at_the_users_line(sizes, options, message):
    found = warnings_of(oajax.dot_product_attention, *ramp(*sizes), **options)
    assert [message in text for text in found] == ([True] if message else [])


def test_paged_attention_and_flax_warn_only_about_the_users_mistakes():
    q, k, v = ramp(1, 4)
    paged = functools.partial(oajax.paged_attention, q, k, v, np.zeros((1, 1), int), 1)
    assert warnings_of(paged) == [] and len(warnings_of(paged, local_window_size=(2, -1))) == 1

    def layer(decode):
        causal = oajax.flax.make_attention_fn(is_causal=True)
        module = nnx.MultiHeadAttention(2, 8, decode=decode, attention_fn=causal, rngs=nnx.Rngs(0))
        module.init_cache((4, 8))
        return module(X[:1], X[:1] if decode else X)

    assert warnings_of(layer, decode=True) == [] and len(warnings_of(layer, decode=False)) == 1


BIG = np.arange(512, dtype="f4")


@pytest.mark.parametrize("big", [BIG, jnp.asarray(BIG), (BIG, BIG, BIG), BIG.tolist()], ids=lambda x: type(x).__name__)
@pytest.mark.parametrize(
    ("name", "run"),
    [
        ("precision", lambda x: oajax.linear(X, X.T, x)),
        ("implementation", lambda x: oajax.softmax(X, implementation=x)),
        ("axis", lambda x: oajax.softmax(X, x)),
        ("eps", lambda x: oajax.rms_norm(X, eps=x)),
        ("k", lambda x: oajax.moe_route(X, x)),
        ("score", lambda x: oajax.moe_route(X, 2, score=x)),
        ("reduction", lambda x: oajax.linear_cross_entropy(X, X.T, LABELS, reduction=x)),
        ("is_causal", lambda x: oajax.dot_product_attention(*QKV, is_causal=x)),
        ("local_window_size", lambda x: oajax.dot_product_attention(*QKV, local_window_size=x)),
        ("group_offset", lambda x: oajax.ragged_dot(X, X.T[None], np.array([6]), group_offset=x)),
        ("out_sharding", lambda x: reference.ragged_dot(X, X.T[None], np.array([6]), out_sharding=x)),
        ("enabled", oajax.batch_invariant),
    ],
)
def test_an_error_names_the_option_and_prints_no_array(name, run, big):
    with pytest.raises((TypeError, ValueError), match=f"^{name} must be") as raised:
        run(big)
    assert len(str(raised.value)) < 170


def test_an_array_as_a_dtype_and_a_traced_option():
    with pytest.raises(TypeError, match=r"preferred_element_type must be a float dtype, got an array float32\[512\]$"):
        oajax.linear(X, X.T, None, BIG)
    with pytest.raises(TypeError, match="eps is compiled in, so it must not be traced"):
        jax.jit(lambda eps: oajax.rms_norm(X, eps=eps))(0.1)


@pytest.mark.parametrize("module", [oajax, reference], ids=["oajax", "reference"])
def test_ragged_dot_takes_the_defaults_of_lax(module):
    run = functools.partial(module.ragged_dot, X, X.T[None], np.array([6]))
    assert program_of(run, group_offset=None, out_sharding=None) == program_of(run)


def test_a_decorator_that_would_have_no_effect_is_refused():
    def tokens():
        yield 0

    async def serve():
        return 0

    for runs_later in (tokens, serve, dict):
        with pytest.raises(TypeError, match="would run after the call"):
            oajax.batch_invariant()(runs_later)
    with pytest.raises(TypeError, match="needs parentheses"):
        oajax.batch_invariant(tokens)


def test_settings_decorate_functions_that_call_themselves():
    def settings():
        target = current_target(None)
        return target.is_invariant, target.requested and target.requested.capability

    @oajax.batch_invariant()
    @oajax.plan_for("sm_86")
    def nested(depth):
        if depth < 0:
            raise KeyError
        with oajax.batch_invariant(np.False_):
            inner = [*nested(depth - 1), settings()] if depth else []
        return [*inner, settings()]

    outside = settings()
    assert nested(1) == [(True, 86), (False, 86), (True, 86)] and nested.__name__ == "nested"
    with pytest.raises(KeyError):
        nested(-1)
    assert settings() == outside
