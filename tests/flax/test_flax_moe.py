import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accuracy import normal, on_cpu
from flax import nnx
from operations import assert_close

from oajax import reference
from oajax.flax import MoE


def loop_over_experts(layer, x):
    logits = x @ layer.router[...]
    scores = jax.nn.softmax(logits) if layer.score == "softmax" else jax.nn.sigmoid(logits)
    is_chosen = scores >= jnp.sort(jax.lax.stop_gradient(scores))[..., -layer.k, None]
    weights = jnp.where(is_chosen, scores, 0)
    y = 0
    for expert, (gate_up, down) in enumerate(zip(layer.gate_up[...], layer.down[...], strict=True)):
        gate, up = jnp.split(x @ gate_up, 2, -1)
        y += weights[..., expert, None] * ((jax.nn.silu(gate) * up) @ down)
    shares = (scores / scores.sum(-1, keepdims=True)).mean((0, 1))
    return y / weights.sum(-1, keepdims=True), len(shares) * (is_chosen.mean((0, 1)) / layer.k * shares).sum()


def gradient_of(function, graph):
    def loss(state, x):
        y, balance = function(nnx.merge(graph, state), x)
        return jnp.sin(y).sum() + 10 * balance, (y, balance)

    return jax.grad(loss, (0, 1), has_aux=True)


@pytest.mark.parametrize(("score", "implementation"), [("softmax", "cuda"), ("sigmoid", None), ("softmax", "xla")])
def test_it_equals_a_dense_loop_over_experts(score, implementation):
    graph, state = nnx.split(MoE(12, 20, 5, 2, score=score, implementation=implementation, rngs=nnx.Rngs(0)))

    x = normal(0, (3, 11, 12))
    with jax.default_matmul_precision("highest"), jax.numpy_rank_promotion("allow"):
        assert_close(
            jax.jit(gradient_of(MoE.__call__, graph))(state, x), on_cpu(gradient_of(loop_over_experts, graph), state, x)
        )


def test_every_option_and_padded_tokens():
    routing = {"score": "sigmoid", "groups": 3, "top_groups": 2, "group_score": "max", "normalize": False, "scale": 2.5}
    options = {"use_selection_bias": True, "use_bias": True, "activation": jnp.multiply}
    graph, state = nnx.split(MoE(12, 20, 6, 2, **routing, **options, implementation="cuda", rngs=nnx.Rngs(0)))
    state = jax.tree.map(lambda x: x + normal(x.size, x.shape, scale=0.1), state)
    x, where = normal(0, (2, 5, 12)), np.arange(5) < np.array([[2], [4]])

    def ours(layer, x):
        y, balance = layer(jnp.where(where[..., None], x, jnp.nan), where)
        return y[where], balance + jnp.abs(y[~where]).sum()

    def by_hand(layer, x):
        logits = x[where] @ layer.router[...] + layer.router_bias[...][None]
        chosen = reference.moe_route(logits, 2, selection_bias=layer.selection_bias[...], **routing)
        biases = {"up_bias": layer.gate_up_bias[...], "down_bias": layer.down_bias[...]}
        y = reference.moe_experts(
            x[where], *chosen, layer.gate_up[...], layer.down[...], activation=jnp.multiply, **biases
        )
        return y, reference.moe_balance_loss(logits, chosen.expert_indices, score="sigmoid")

    with jax.default_matmul_precision("highest"):
        assert_close(jax.jit(gradient_of(ours, graph))(state, x), on_cpu(gradient_of(by_hand, graph), state, x))
    assert "selection_bias" not in nnx.state(nnx.merge(graph, state), nnx.Param)


def test_an_initializer_sees_one_experts_matrix():
    layer = MoE(8, 4, 3, 2, kernel_init=nnx.initializers.orthogonal(), rngs=nnx.Rngs(0))
    squares = jnp.matmul(layer.gate_up[...], layer.gate_up[...].mT, precision="highest")
    assert_close(squares, np.stack([np.eye(8)] * 3))
    assert not np.allclose(layer.gate_up[0], layer.gate_up[1])


def test_dtypes_and_parameters():
    layer = nnx.eval_shape(lambda: MoE(8, 16, 4, 2, dtype=jnp.bfloat16, rngs=nnx.Rngs(0)))
    assert [x.dtype for x in jax.tree.leaves(nnx.state(layer, nnx.Param))] == [jnp.float32] * 3
    y, balance = nnx.eval_shape(MoE.__call__, layer, jnp.ones(8))
    assert (y.shape, y.dtype, balance.shape, balance.dtype) == ((8,), jnp.bfloat16, (), jnp.float32)


def test_bad_arguments():
    with pytest.raises(ValueError, match="k must be at most num_experts = 4"):
        MoE(8, 16, 4, 5, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="where must broadcast"):
        MoE(8, 16, 4, 2, rngs=nnx.Rngs(0))(np.ones((2, 8)), np.ones(3, bool))
    with pytest.raises(ValueError, match="d_hidden must be positive"):
        MoE(8, 0, 4, 2, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match=r"d_model = 12, got \(2, 6\)"):
        MoE(12, 20, 5, 2, rngs=nnx.Rngs(0))(np.ones((2, 6)))
