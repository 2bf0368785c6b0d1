"""`check_invariant` finds what breaks the promise, wherever it lies, and nothing else."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType
from mamba3_cases import bind, random_inputs
from meshes import make_mesh
from operations import OPERATIONS

import oajax
from oajax._models import llama, sampling

X = jax.ShapeDtypeStruct((4, 8, 8), "float32")
LABELS = np.zeros((4, 8), "i4")


def findings(function, *arguments, **keywords):
    """The line and the text of each."""
    try:
        assert oajax.check_invariant(function, *arguments, **keywords) is None
    except ValueError as error:
        assert "not batch invariant" in str(error), error
        return [(int(line), text) for line, text in re.findall(r"^  .+?:(\d+): (.*)$", str(error), re.MULTILINE)]
    return []


def line_of(function):
    return function.__code__.co_firstlineno


def over_devices(function):
    return jax.shard_map(function, mesh=make_mesh(AxisType.Auto), in_specs=P("data"), out_specs=P("data"))


attend = oajax.dot_product_attention
BREAKS = {
    "a matrix product. Use oajax.linear": lambda x: x @ x,
    "a matrix product. Use": lambda x: jnp.einsum("bij,bkj->bik", x[..., :2], x[..., :2]),
    "a grouped product. Use oajax.ragged_dot": lambda x: lax.ragged_dot(x[0], x, LABELS[:, 0]),
    "a convolution": lambda x: jnp.convolve(x[0, 0], x[0, 1]),
    "a float sum. Within": lambda x: x[..., :3].mean(-1),
    "a float sum. Within a token": lambda x: lax.reduce(x, 0.0, lambda a, b: a + b, (2,)),
    "a float sum. Use oajax.softmax": lambda x: jax.nn.log_softmax(x),
    "a running float sum": lambda x: x.cumsum(1),
    "a product along an axis": lambda x: x.prod(1),
    "a sum over windows": lambda x: lax.reduce_window(x, 0.0, lax.add, (1, 3, 1), (1, 1, 1), "SAME"),
    "a scatter that accumulates": lambda x: jax.ops.segment_sum(x, LABELS[:, 0], 2),
    "a library routine": lambda x: jnp.fft.rfft(x),
    "a float sum in oajax's rms_norm. Call the kernels": lambda x: oajax.rms_norm(x, implementation="xla"),
    "a matrix product in oajax's linear. Call the kernels": lambda x: oajax.reference.linear(x, x[0]),
    "linear_cross_entropy. Return each": lambda x: oajax.linear_cross_entropy(x, x[0], LABELS, reduction="mean"),
    "attention with dropout": lambda x: attend(x, x, x, dropout_rate=0.1, dropout_rng=jax.random.key(0)),
    "merge_attention": lambda x: oajax.merge_attention([x, x], [x[..., 0]] * 2),
    "without kernels. The cause is that the kernels serve head": lambda x: attend(*[jnp.tile(x, (1, 1, 33))] * 3),
    "softmax inside batch_invariant(False)": lambda x: oajax.batch_invariant(False)(oajax.softmax)(x),
    "the derivative of an oajax operation": lambda x: jax.vjp(oajax.softmax, x)[1](x),
    "the derivative of an oajax operation.": lambda x: jax.jvp(oajax.rms_norm, (x,), (x,))[1],
}


@pytest.mark.parametrize(("words", "function"), BREAKS.items(), ids=BREAKS)
def test_it_names_the_line_and_a_remedy(words, function):
    ((line, text),) = findings(function, X)
    assert line == line_of(function) and words in text


def write_to_a_reference(x):
    reference = jax.new_ref(x)
    reference[...] = x @ x
    return reference[...]


def test_sums_over_devices_rings_and_references():
    assert "over devices" in findings(over_devices(lambda x: lax.psum(x, "data") + x), X)[0][1]
    assert not findings(over_devices(lambda x: lax.pmax(x, "data") + x), X)
    ((_, text),) = findings(over_devices(lambda x: oajax.ring_attention(x, x, x, axis_name="data")), X)
    assert text.startswith("ring_attention")
    assert len(findings(write_to_a_reference, X)) == 1


def test_mamba3_in_parts():
    inputs = random_inputs(9)
    state = jax.eval_shape(bind(oajax.mamba3_mimo, return_state=True), inputs)[1]
    assert not findings(bind(oajax.mamba3_mimo, return_state=True, lengths=np.array([3, 9])), inputs)
    assert findings(lambda state, inputs: bind(oajax.mamba3_mimo, initial_state=state)(inputs), state, inputs)
    assert findings(bind(oajax.mamba3_mimo, segment_ids=np.zeros((2, 9), "i4")), inputs)


KEEPS = {
    "maxima": lambda x: (x.max(), x.argmin(1), lax.cummax(x, 1), lax.top_k(x, 3), jnp.sort(x), (x > 0).any()),
    "a maximum of one's own": lambda x: lax.reduce(x, 0.0, lambda a, b: jnp.maximum(a, b), (2,)),
    "pooled maxima": lambda x: lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 1), (1, 1, 1), "SAME"),
    "integers": lambda x: (
        (x > 0).sum(),
        x.astype(int).cumsum(1),
        x.astype(int) @ LABELS.T,
        jnp.bincount(LABELS[0], length=3),
    ),
    "two terms": lambda x: x[..., :2].sum(-1),
    "outer products": lambda x: (jnp.einsum("i,j->ij", x[0, 0], x[0, 1]), x[..., :1] @ x[:, :1]),
    "writes": lambda x: (x.at[LABELS[0]].set(0), x.at[1].add(1), x.at[np.arange(2)].add(1, unique_indices=True)),
    "a sum that no result needs": lambda x: (x.sum(), x + 1)[1],
    "a sum that is only printed": lambda x: jax.debug.print("{}", x.sum()) or x,
    "a gradient that is not returned": lambda x: jax.grad(lambda x: ((y := oajax.softmax(x)).var(), y), has_aux=True)(
        x
    )[1],
    "each token's loss": lambda x: oajax.linear_token_loss(lambda p, *_: (p, p), x, x[0], LABELS, has_aux=True)[1],
    "no dropout": lambda x: attend(x, x, x, dropout_rate=0.0),
    "sample": lambda x: oajax.sample(jax.random.split(jax.random.key(0), (4, 8)), x, top_p=0.9),
}


@pytest.mark.parametrize("function", KEEPS.values(), ids=KEEPS)
def test_what_is_exact_or_unused_passes(function):
    assert not findings(function, X)


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_our_operations_pass_where_the_promise_covers_them(architecture):
    with oajax.plan_for(architecture):
        refused = [name for name, operation in OPERATIONS.items() if findings(operation.on(None), *operation.inputs(2))]
    assert refused == ["programmable", "mamba3_step"]


def square(x):
    return x @ x


def with_custom_vjp(function):
    wrapped = jax.custom_vjp(function)
    wrapped.defvjp(lambda x: (function(x), None), lambda _, g: (g.cumsum(0),))
    return wrapped


def with_custom_jvp(function):
    wrapped = jax.custom_jvp(function)
    wrapped.defjvp(lambda xs, ts: (function(*xs), ts[0].cumsum(0)))
    return wrapped


AROUND = {
    "jit": jax.jit,
    "vmap of jit": lambda f: jax.vmap(jax.jit(f)),
    "checkpoint": jax.checkpoint,
    "scan": lambda f: lambda x: lax.scan(lambda x, _: (jax.checkpoint(f)(x), None), x, length=2)[0],
    "while": lambda f: lambda x: lax.while_loop(lambda x: x.max() < 1, f, x),
    "cond": lambda f: lambda x: lax.cond(x.max() < 1, jnp.sin, f, x),
    "shard_map": over_devices,
    "custom_vjp": with_custom_vjp,
    "custom_jvp": with_custom_jvp,
    "the value of a gradient": lambda f: lambda x: jax.vjp(jax.jit(f), x)[0],
}


@pytest.mark.parametrize("transform", AROUND.values(), ids=AROUND)
def test_it_looks_inside_transformations(transform):
    assert [line for line, _ in findings(transform(square), X)] == [line_of(square) + 1]
    assert not findings(transform(lambda x: oajax.softmax(x)), X)


def test_a_cached_library_function_is_reported_at_each_of_its_callers():
    def model(x):
        first = jnp.linalg.norm(x, axis=-1)
        return first + jnp.linalg.norm(x + 1, axis=-1)

    jax.make_jaxpr(oajax.batch_invariant()(model))(X)
    assert [line - line_of(model) for line, _ in findings(model, X)] == [1, 2]
    assert findings(jnp.sum, X)[0][0] == line_of(findings) + 3


def test_other_arguments_stay_as_they_are_and_no_note_reaches_a_program():
    assert findings(lambda x, *, name: getattr(x, name)(), X, name="sum")
    function = jax.jit(BREAKS["merge_attention"])
    assert findings(function, X) and "oajax<" not in function.lower(X).as_text(debug_info=True)


@pytest.mark.parametrize("experts", [0, 4])
def test_a_whole_sampler_passes_only_on_our_products_and_norms(experts):
    sizes = llama.Sizes(2, 1, 16, hidden=8, heads=2, width=16, vocabulary=64, length=32, experts=experts, slots=2)
    state = jax.eval_shape(lambda: (llama.initialize(sizes), sampling.empty_pools(sizes, 4, "bfloat16")))
    request = sampling.Request(LABELS[:2], LABELS[0, :2], LABELS[0, :2], LABELS[:2, :2])
    extend = functools.partial(sampling.extend, sizes=sizes)
    assert not findings(extend, *state, request, operations=llama.INVARIANT)
    assert findings(extend, *state, request, operations=llama.Operations())
