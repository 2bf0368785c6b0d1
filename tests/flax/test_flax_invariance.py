"""Flax's layers on `linear` and `rms_norm`."""

import functools

import jax
import numpy as np
import pytest
from accuracy import normal
from flax import linen, nnx
from operations import assert_close

import oajax
import oajax.flax
from oajax._runtime.unstable import live_equations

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
    assert operations_in(lambda x: model(x), X) == [
        "rms_norm",
        *["linear"] * 3,
        "dot_product_attention",
        "linear",
        "linear",
    ]
    assert_close(run(), before)


def subclass(base, *methods, **keywords):
    def passing_on(name):
        return lambda self, x: 2 * getattr(super(own, self), name)(x)

    own = type(base)("Own", (base,), {name: passing_on(name) for name in methods}, **keywords)
    return own


class Tied(nnx.Module):
    def __init__(self, embed):
        self.embed = embed

    def __call__(self, x):
        return self.embed.attend(x)


@functools.wraps(oajax.flax.attention_fn)
def marked_attention(query, *others, **keywords):
    return oajax.flax.attention_fn(2 * query, *others, **keywords)


def attention(rngs, kind=nnx.MultiHeadAttention, **options):
    return kind(2, 16, decode=False, rngs=rngs, **options)


NORMAL = nnx.initializers.normal(1)
RANDOM = {"b_initializer": NORMAL}
CONVERTED = {
    "LoRA": lambda rngs: nnx.LoRA(16, 4, 8, base_module=nnx.Linear(16, 8, rngs=rngs), rngs=rngs, **RANDOM),
    "LoRALinear": lambda rngs: nnx.LoRALinear(16, 8, lora_rank=4, rngs=rngs, **RANDOM),
    "Embed": lambda rngs: Tied(nnx.Embed(9, 16, rngs=rngs)),
    "LayerNorm": lambda rngs: nnx.LayerNorm(16, scale_init=NORMAL, bias_init=NORMAL, rngs=rngs),
    "attention": attention,
    "attention with norms": lambda rngs: attention(rngs, normalize_qk=True),
    "attention with options": lambda rngs: attention(rngs, attention_fn=oajax.flax.make_attention_fn(is_causal=True)),
    "a partial": lambda rngs: attention(rngs, attention_fn=functools.partial(oajax.flax.attention_fn, softcap=1.0)),
    "a marked function": lambda rngs: attention(rngs, attention_fn=marked_attention),
    "no sums": lambda rngs: nnx.Sequential(nnx.Dropout(0.5, deterministic=True), nnx.PReLU()),
    "a subclass": lambda rngs: subclass(nnx.RMSNorm)(16, rngs=rngs),
    "a subclass that is no pytree": lambda rngs: subclass(nnx.LoRA, pytree=False)(16, 4, 8, rngs=rngs, **RANDOM),
    "an own lookup": lambda rngs: Tied(subclass(nnx.Embed, "__call__")(9, 16, rngs=rngs)),
    "an own call on our class": lambda rngs: subclass(oajax.flax.RMSNorm, "__call__")(16, rngs=rngs),
    "an own call on our function": lambda rngs: subclass(nnx.Linear, "__call__")(
        16, 8, dot_general=oajax.flax.dot_general, rngs=rngs
    ),
}


@pytest.mark.parametrize("name", CONVERTED)
def test_a_converted_layer_keeps_its_function_and_leaves_xla_no_sum(name):
    model = CONVERTED[name](nnx.Rngs(0))
    kind, state, before = type(model), nnx.state(nnx.clone(model)), model(X)
    oajax.flax.use_invariant_layers(oajax.flax.use_invariant_layers(model))
    assert isinstance(model, kind)
    jax.tree.map(np.testing.assert_array_equal, nnx.state(model), state)
    for copy in (model, nnx.clone(model), nnx.merge(nnx.graphdef(model), state)):
        primitives = {equation.primitive.name for equation in live_equations(jax.make_jaxpr(lambda x, m=copy: m(x))(X))}
        assert not primitives & {"dot_general", "reduce_sum"}
    assert_close(nnx.jit(lambda model: model(X))(model), before)


def test_a_converted_model_decodes_with_the_bits_of_its_training_pass(monkeypatch):
    for name in (
        "linear",
        "rms_norm",
        "layer_norm",
        "dot_product_attention",
    ):  # The layers' default is jnp without a GPU.
        monkeypatch.setattr(oajax, name, on_the_kernels(getattr(oajax, name)))
    rngs = nnx.Rngs(0)
    layers = [
        nnx.RMSNorm(16, rngs=rngs),
        CONVERTED["LayerNorm"](rngs),
        CONVERTED["LoRALinear"](rngs),
        Tied(nnx.Embed(9, 8, rngs=rngs)),
    ]
    mixer, tail = oajax.flax.use_invariant_layers(nnx.List([attention(rngs), nnx.Sequential(*layers)]))
    with oajax.batch_invariant():
        trained = nnx.jit(lambda mixer, tail: tail(mixer(X, is_causal=True)))(mixer, tail)
        mixer.init_cache((1, 8, 16))
        step = nnx.jit(lambda mixer, tail, x: tail(mixer(x, decode=True)))
        decoded = [step(mixer, tail, X[1:, t : t + 1]) for t in range(5)]
    np.testing.assert_array_equal(np.concatenate(decoded, 1), trained[1:])


def on_the_kernels(operation):
    return lambda *arguments, **keywords: operation(*arguments, **keywords | {"implementation": "cuda"})


REFUSED = {
    " is a BatchNorm, which has no": lambda rngs: nnx.BatchNorm(16, rngs=rngs),
    " is a LayerNorm.*last axis": lambda rngs: nnx.LayerNorm(16, reduction_axes=(1, 2), rngs=rngs),
    " is a ConvTranspose": lambda rngs: nnx.ConvTranspose(16, 16, 3, rngs=rngs),
    " is a GRUCell": lambda rngs: nnx.GRUCell(16, 16, rngs=rngs),
    " is a WeightNorm": lambda rngs: nnx.WeightNorm(nnx.Linear(16, 16, rngs=rngs), rngs=rngs),
    " is a ToNNX": lambda rngs: nnx.bridge.ToNNX(linen.Dense(16), rngs=rngs),
    " is a Own, whose base Conv has no": lambda rngs: subclass(nnx.Conv)(16, 16, 3, rngs=rngs),
    ".*own attention_fn": lambda rngs: attention(rngs, attention_fn=functools.partial(nnx.dot_product_attention)),
    ".*own dot_general": lambda rngs: nnx.Linear(16, 16, dot_general=lambda *xs, **_: xs[0], rngs=rngs),
    ".*dot_general_cls": lambda rngs: nnx.LinearGeneral(16, 16, dot_general_cls=object, rngs=rngs),
    ".*batch_axis": lambda rngs: nnx.LinearGeneral(16, 16, batch_axis={0: 2}, rngs=rngs),
    ".*last axis": lambda rngs: nnx.RMSNorm(16, reduction_axes=(1, 2), rngs=rngs),
    ".*own __call__.*dot_general=": lambda rngs: subclass(nnx.Linear, "__call__")(16, 16, rngs=rngs),
    ".*own __call__.*attention_fn=": lambda rngs: attention(rngs, subclass(nnx.MultiHeadAttention, "__call__")),
    ".*own __call__.*oajax.flax.RMSNorm": lambda rngs: subclass(nnx.RMSNorm, "__call__")(16, rngs=rngs),
    ".*own attend.*oajax.flax.Embed": lambda rngs: subclass(nnx.Embed, "attend")(9, 16, rngs=rngs),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_layer_without_an_invariant_form_is_named_and_nothing_changes(message):
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(CONVERTED["LoRALinear"](rngs), REFUSED[message](rngs), nnx.RMSNorm(16, rngs=rngs))
    before = nnx.graphdef(model)
    with pytest.raises(ValueError, match=rf"model\.layers\.1{message}"):
        oajax.flax.use_invariant_layers(model)
    assert nnx.graphdef(model) == before


def test_a_layer_that_the_conversion_could_not_reach_is_refused():
    embed, norm = nnx.Embed(9, 12, rngs=nnx.Rngs(0)), nnx.LayerNorm(12, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="is a bound method of Embed"):
        oajax.flax.use_invariant_layers(nnx.Sequential(embed, embed.attend))
    with pytest.raises(ValueError, match="hides a LayerNorm in a partial"):
        oajax.flax.use_invariant_layers(nnx.Sequential(embed, functools.partial(norm, mask=None)))
    with pytest.raises(TypeError, match="must be an NNX module, got function"):
        oajax.flax.use_invariant_layers(lambda x: embed(x))


def test_a_linen_model_is_refused():
    with pytest.raises(TypeError, match="must be an NNX module"):
        oajax.flax.use_invariant_layers(linen.Dense(4))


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


def test_check_invariant_names_the_layers_until_they_are_converted():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.RMSNorm(16, rngs=rngs),
        nnx.MultiHeadAttention(2, 16, decode=False, rngs=rngs),
        oajax.flax.Mamba3(16, d_state=8, head_dim=8, norm=True, rngs=rngs),
        lambda x: oajax.flax.MoE(16, 8, 4, 2, rngs=nnx.Rngs(1))(x)[0],
    )
    with pytest.raises(ValueError) as error:
        oajax.check_invariant(nnx.jit(lambda model: model(X)), model)
    hint = ", or oajax.flax.use_invariant_layers on an NNX model."
    assert [line.partition(": ")[2] for line in str(error.value).splitlines()[1:]] == [
        f"a float sum in flax's RMSNorm. Use oajax.rms_norm{hint}",
        f"a matrix product in flax's LinearGeneral. Use oajax.linear{hint}",
        f"a matrix product in flax's MultiHeadAttention. Use oajax.dot_product_attention{hint}",
        f"a float sum in flax's MultiHeadAttention. Use oajax.dot_product_attention{hint}",
    ]
    oajax.check_invariant(lambda model: model(X), oajax.flax.use_invariant_layers(model))
