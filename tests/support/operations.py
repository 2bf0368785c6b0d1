"""Each operation as a function of arrays with one leading batch axis, for tests that apply to all."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accuracy import normal
from mamba3_cases import random_inputs

import oajax
from oajax._runtime import HOPPER
from oajax._runtime.target import local_architectures


@dataclasses.dataclass(frozen=True, eq=False)
class Operation:
    function: Callable  # (batched arrays, shared arrays, implementation)
    inputs: Callable  # batch size -> (batched, shared)
    residual_name: str
    heads: tuple | None = None  # the axis of heads or rows in each array, by which the work can be shared
    launches: tuple[int, int] = (1, 1)  # forward, and backward for the first batched array
    tolerance: float = 1e-4
    hopper_passes: tuple[str, ...] = ()  # that must reach the Hopper tier, as `explain` names them

    def on(self, implementation):
        return functools.partial(self.function, implementation=implementation)

    def assert_close(self, ours, theirs):
        assert_close(ours, theirs, self.tolerance)

    def assert_tier(self, function, *inputs):
        if self.hopper_passes:
            calls = oajax.explain(function, *inputs)
            assert {call.tier for call in calls if call.operation in self.hopper_passes} == {"hopper"}, calls

    def specs(self, batch_axis, head_axis):
        def spec(first, axis):
            entries = [first] + [None] * (axis or 0)
            return jax.P(*entries) if axis is None else jax.P(*entries[:-1], head_axis)

        sides = zip((batch_axis, None), self.heads, strict=True)
        return tuple(
            jax.tree.map(functools.partial(spec, first), axes, is_leaf=lambda x: x is None) for first, axes in sides
        )


def collectives_in(compiled):
    """But for gathers of one value for each head, by which a replicated weight gets its gradient."""
    text = re.sub(r"32\[(1,)*2(,1)*\]\S* all-gather", "", compiled.as_text())
    return set(re.findall(r" (all-[a-z-]+?|collective-permute|reduce-scatter)(?:-start)?\(", text)) - {
        "all-reduce-done"
    }


def gradient_of(function, argnums=(0, 1)):
    return jax.value_and_grad(lambda *inputs: jnp.sin(3 * function(*inputs)).sum(), argnums)


def assert_close(ours, theirs, tolerance=1e-4):
    def one(x, y):
        np.testing.assert_allclose(x, y, rtol=0, atol=tolerance * max(np.abs(y).max(), 1), equal_nan=False)

    jax.tree.map(one, *jax.device_get((ours, theirs)))


def _attention(batched, shared, implementation):
    options = {"is_causal": True, "precision": "highest", "implementation": implementation}
    return oajax.dot_product_attention(*batched, shared[0], sinks=shared[1], **options)


def _attention_inputs(batch):
    qkv = [normal(seed, (batch, 20, heads, 16)) for seed, heads in enumerate((8, 4, 4))]
    return qkv, [normal(3, (20, 20)), normal(4, (8,))]


def _hopper_attention(batched, shared, implementation):
    """float32 outside, so that the tests' own arithmetic adds no rounding."""
    qkv = (x.astype(jnp.float16) for x in batched)
    with oajax.plan_for("sm_90"):
        out = oajax.dot_product_attention(
            *qkv, shared[0], sinks=shared[1], is_causal=True, implementation=implementation
        )
    return out.astype(jnp.float32)


def _hopper_attention_inputs(batch):
    """Up to 64 queries, keys or channels would leave so small a call to the portable tier."""
    qkv = [normal(seed, (batch, 68, 2, dim)) for seed, dim in enumerate((72, 72, 8))]
    return qkv, [normal(3, (68, 68)), normal(4, (2,))]


def _programmable(batched, shared, implementation):
    """b differs under `shard_map` and `vmap`, so these functions do not read it. Nor does this dropout."""
    table, slopes = map(jnp.asarray, shared)

    def score_fn(logit, b, n, i, j):
        return logit + table[n, i - j] + jnp.tanh(logit) * slopes[n]

    return oajax.dot_product_attention(
        *batched,
        mask=np.arange(12) != 3,
        mask_fn=lambda b, n, i, j: j <= i + n,
        score_fn=score_fn,
        dropout_rate=0.25,
        dropout_rng=jax.random.key(0),
        broadcast_dropout=True,
        precision="highest",
        implementation=implementation,
    )


def _programmable_inputs(batch):
    return [normal(seed, (batch, 12, 2, 16)) for seed in range(3)], [normal(3, (2, 7)), normal(4, (2,))]


def _mamba3(batched, weights, implementation):
    return oajax.mamba3_mimo(*batched[1:], weights, z=batched[0], precision="highest", implementation=implementation)


def _mamba3_inputs(batch):
    inputs = random_inputs(10, batch=(batch,), heads=4, rank=1, state=4, dim=4, angles=2, dtype="float32")
    return [inputs[name] for name in ("z", "q", "k", "v", "log_decay", "dt", "trap_logit", "angle_rate")], inputs[
        "weights"
    ]


def _route_weights(batched, shared, implementation):
    indices = (100 * batched[0][..., :3]).astype(int) % 8
    return oajax.moe_route_weights(batched[0], indices, implementation=implementation)


def _mamba3_step(batched, weights, implementation):
    state = oajax.Mamba3State(*batched[8:])
    return oajax.mamba3_step(state, *batched[1:8], weights, z=batched[0], implementation=implementation)[0]


def _mamba3_step_inputs(batch):
    sequence, weights = _mamba3_inputs(batch)
    state = [normal(seed, (batch, 4, *core)) for seed, core in enumerate([(2,), (4, 4), (1, 4), (4,)])]
    return [x[:, 0] for x in sequence] + state, weights


def _cross_entropy(batched, shared, implementation):
    labels = (100 * batched[0][..., 0]).astype(int) % 9
    return oajax.softmax_cross_entropy(batched[0], labels, implementation=implementation)[..., None]


def _experts(batched, shared, implementation):
    """These have no batch axes of their own, so each element of the batch is a `vmap` step."""

    def layer(x, weights):
        plan = oajax.moe_plan((100 * weights).astype(int) % 4, 3, implementation=implementation)
        rows = oajax.moe_dispatch(x, plan, implementation=implementation)
        rows = oajax.ragged_dot(rows, *shared, plan.group_sizes, "highest", implementation=implementation)
        return oajax.moe_combine(rows, weights, plan, implementation=implementation)

    return (jax.vmap(layer) if batched[0].ndim == 3 else layer)(*batched)


def _expert_layer(batched, shared, implementation):
    def layer(x, weights):
        options = {"up_bias": shared[2], "precision": "highest", "implementation": implementation}
        return oajax.moe_experts(x, weights, (100 * weights).astype(int) % 4, *shared[:2], **options)

    return (jax.vmap(layer) if batched[0].ndim == 3 else layer)(*batched)


def _expert_layer_inputs(batch):
    shared = [normal(seed, shape, scale=0.5) for seed, shape in enumerate([(3, 4, 8), (3, 4, 4), (3, 8)], 2)]
    return [normal(0, (batch, 5, 4)), normal(1, (batch, 5, 2))], shared


def _head(batched, shared, implementation):
    labels = (100 * batched[0][..., 0]).astype(int) % 9
    losses = oajax.linear_cross_entropy(*batched, *shared, labels, precision="highest", implementation=implementation)
    return losses[..., None]


def _simple(function, residual_name, shared=(), **fields):
    """`function` takes an array [batch, 4, 8], then the shared arrays."""
    return Operation(
        lambda batched, shared, implementation: function(*batched, *shared, implementation=implementation),
        lambda batch: ([normal(0, (batch, 4, 8))], [normal(1, shape) for shape in shared]),
        residual_name,
        **fields,
    )


def _route(logits, bias, implementation):
    return oajax.moe_route(logits, 2, selection_bias=bias / 9, implementation=implementation).weights


_MAMBA3_HEADS = ([2, None, None, 2, 2, 2, 2, 2], oajax.Mamba3Weights(*[0] * 7))
OPERATIONS = {
    "attention": Operation(_attention, _attention_inputs, "oajax_attention", ([2, 2, 2], [None, 0])),
    "programmable": Operation(
        _programmable, _programmable_inputs, "oajax_attention", ([2, 2, 2], [None, None]), launches=(3, 1)
    ),
    "mamba3": Operation(_mamba3, _mamba3_inputs, "oajax_mamba3", _MAMBA3_HEADS),
    "mamba3_step": Operation(
        _mamba3_step,
        _mamba3_step_inputs,
        "oajax_mamba3",
        ([1, None, None, *[1] * 9], _MAMBA3_HEADS[1]),
        launches=(1, 2),
    ),
    "softmax": _simple(functools.partial(oajax.softmax, axis=-2), "oajax_softmax"),
    "log_softmax": _simple(
        functools.partial(oajax.log_softmax, where=np.ones(8, bool)), "oajax_softmax", heads=([1], [])
    ),
    "masked_softmax": _simple(oajax.masked_softmax, "oajax_softmax", [(4, 8)], heads=([1], [0])),
    "cross_entropy": Operation(
        _cross_entropy, lambda batch: ([normal(0, (batch, 4, 8))], []), "oajax_softmax", ([1], [])
    ),
    "moe_route_weights": Operation(
        _route_weights, lambda batch: ([np.exp(normal(0, (batch, 4, 8)))], []), "oajax_moe", ([1], [])
    ),
    "moe_route": _simple(_route, "oajax_moe", [(8,)], heads=([1], [None])),
    "linear": _simple(functools.partial(oajax.linear, precision="highest"), "oajax_linear", [(8, 6)]),
    "rms_norm": _simple(oajax.rms_norm, "oajax_rms_norm", [(8,)], heads=([1], [None])),
    "layer_norm": _simple(oajax.layer_norm, "oajax_layer_norm", [(8,), (8,)], heads=([1], [None, None])),
    "experts": Operation(
        _experts,
        lambda batch: ([normal(0, (batch, 5, 4)), normal(1, (batch, 5, 2))], [normal(2, (3, 4, 4))]),
        "oajax_moe",
        launches=(4, 3),
    ),
    "moe_experts": Operation(_expert_layer, _expert_layer_inputs, "oajax_moe", launches=(4, 3)),
    "head": Operation(
        _head,
        lambda batch: ([normal(0, (batch, 4, 8))], [normal(1, (8, 8), scale=0.5)]),
        "oajax_softmax",
        ([1], [None]),
    ),
}
ONE_OF_EACH_FAMILY = ["attention", "programmable", "mamba3", "masked_softmax", "experts"]
if not any(card.obstacle_to(HOPPER) for card in local_architectures()):
    OPERATIONS["attention_on_hopper"] = dataclasses.replace(
        OPERATIONS["attention"],
        function=_hopper_attention,
        inputs=_hopper_attention_inputs,
        tolerance=5e-3,
        hopper_passes=("dot_product_attention", "dot_product_attention's gradient"),
    )
    ONE_OF_EACH_FAMILY.append("attention_on_hopper")
each_operation = pytest.mark.parametrize("operation", OPERATIONS.values(), ids=OPERATIONS)
# For what the shared primitive does alike for all.
each_family = pytest.mark.parametrize(
    "operation", list(map(OPERATIONS.get, ONE_OF_EACH_FAMILY)), ids=ONE_OF_EACH_FAMILY
)


def largest_float_array(function, *inputs):
    """The number of values in the largest that the lowered program holds."""
    shapes = set(re.findall(r"tensor<([\dx]+)xb?f\d", jax.jit(function).lower(*inputs).as_text()))
    return max(math.prod(map(int, shape.split("x"))) for shape in shapes)
