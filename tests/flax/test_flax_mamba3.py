import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accuracy import normal
from flax import nnx
from folders import DATA
from operations import assert_close

from oajax.flax import Mamba3

GOLDEN = dict(np.load(DATA / "mamba3_layer.npz"))


def with_prefix(prefix):
    return {name.removeprefix(prefix): array for name, array in GOLDEN.items() if name.startswith(prefix)}


@pytest.fixture(autouse=True)
def accurate_products():
    with jax.default_matmul_precision("highest"):
        yield


@pytest.mark.parametrize("implementation", ["cuda", "xla"])
def test_the_authors_output_and_gradients(implementation):
    layer = Mamba3.from_state_dict(with_prefix("param."), implementation=implementation)

    def loss(layer, u):
        return (layer(u) * GOLDEN["dout"]).sum(), layer(u)

    (gradients, du), out = nnx.jit(nnx.grad(loss, argnums=(0, 1), has_aux=True))(layer, GOLDEN["u"])
    expected = nnx.state(Mamba3.from_state_dict(with_prefix("grad.")))
    assert_close(jax.tree.leaves((out, du, gradients)), jax.tree.leaves((GOLDEN["out"], GOLDEN["grad_u"], expected)))


def test_a_prompt_then_steps_give_the_whole_sequence():
    layer = Mamba3(16, d_state=8, head_dim=4, groups=2, rank=2, norm=True, implementation="cuda", rngs=nnx.Rngs(0))
    u, run, step = (
        normal(0, (2, 12, 16)),
        nnx.jit(Mamba3.__call__, static_argnames="return_state"),
        nnx.jit(Mamba3.step),
    )
    prompt, state = run(layer, u[:, :7], return_state=True)
    outputs = [prompt]
    for t in range(7, 12):
        y, state = step(layer, state, u[:, t])
        outputs.append(y[:, None])
    assert_close(np.concatenate(outputs, 1), run(layer, u))
    assert_close(step(layer, None, u[:, 7])[0], run(layer, u, np.arange(12) // 7)[:, 7])


def test_a_padded_prompt_then_a_step():
    layer = Mamba3(16, d_state=8, head_dim=4, rank=2, rotary="interleaved", rngs=nnx.Rngs(0))
    u, lengths = normal(0, (2, 12, 16)), np.array([7, 3])
    padded = np.where((np.arange(12) < lengths[:, None])[..., None], u, np.nan)

    def after_the_prompt(layer):
        return layer.step(layer(padded, return_state=True, lengths=lengths)[1], u[[0, 1], lengths])[0]

    def in_one_call(layer):
        return layer(u)[np.arange(2), lengths]

    def with_gradients(function):
        return nnx.jit(nnx.value_and_grad(lambda layer: jnp.sin(function(layer)).sum()))(layer)

    assert_close(with_gradients(after_the_prompt), with_gradients(in_one_call))


def test_a_siso_checkpoint_turns_neighbouring_channels():
    """Putting the even channels of q and k first makes it a MIMO checkpoint of rank 1."""
    shapes = {
        "in_proj.weight": (2 * 32 + 2 * 8 + 3 * 4 + 2, 16),
        "out_proj.weight": (16, 32),
        "dt_bias": (4,),
        "D": (4,),
    }
    of_channels = {"B_bias": (4, 1, 8), "C_bias": (4, 1, 8), "B_norm.weight": (8,), "C_norm.weight": (8,)}
    siso = {name: normal(seed, shape, scale=0.5) for seed, (name, shape) in enumerate((shapes | of_channels).items())}
    order = np.r_[0:8:2, 1:8:2]
    mimo = siso | {name: siso[name][..., order] for name in of_channels}
    mimo["in_proj.weight"] = siso["in_proj.weight"][np.r_[0:64, 64 + order, 72 + order, 80:94]]
    mimo |= dict.fromkeys(("mimo_x", "mimo_z", "mimo_o"), np.ones((4, 1, 8)))
    u, run = normal(0, (2, 12, 16)), nnx.jit(Mamba3.__call__)
    assert_close(run(Mamba3.from_state_dict(siso, implementation="cuda"), u), run(Mamba3.from_state_dict(mimo), u))


def test_initial_values_and_dtypes():
    layer = Mamba3(64, dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    assert layer.in_proj.kernel.shape == (64, 2 * 128 + 2 * 4 * 128 + 3 * 2 + 32)
    dt = jax.nn.softplus(layer.dt_bias[...])
    assert dt.min() >= 0.001 and dt.max() <= 0.1
    assert len(jax.tree.leaves(nnx.state(layer, nnx.Param))) == len(jax.tree.leaves(nnx.state(layer))) == 11
    with jax.numpy_dtype_promotion("standard"):  # for nnx.Linear
        assert jax.eval_shape(layer, normal(0, (5, 64))).dtype == jnp.bfloat16


def test_the_flat_norm_weight_is_loaded():
    layer = Mamba3.from_state_dict(with_prefix("param.") | {"norm.weight": np.arange(64.0)})
    np.testing.assert_array_equal(layer.norm[...], np.arange(64).reshape(4, 16))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"D": None}, "missing parameters: D"),
        (dict.fromkeys(("mimo_x", "mimo_z", "mimo_o")), "missing parameters: mimo_o, mimo_x, mimo_z"),
        ({"A_log": np.ones(4)}, "unknown parameters: A_log"),
        ({"mimo_x": np.ones((4, 4, 8))}, r"mimo_x must have shape \(4, 4, 16\)"),
        ({"B_bias": np.ones((4, 4, 8))}, "B_bias must have shape"),
        ({"C_bias": np.ones(16)}, "C_bias must have 3"),
        ({"in_proj.weight": np.ones((290, 32))}, r"in_proj\.weight must have"),
        ({"out_proj.weight": np.ones((64, 32))}, r"out_proj\.weight must have shape \(32, 64\)"),
    ],
)
def test_a_bad_parameter_is_named(changes, message):
    arrays = {name: array for name, array in (with_prefix("param.") | changes).items() if array is not None}
    with pytest.raises(ValueError, match=message):
        Mamba3.from_state_dict(arrays)


def test_bad_sizes():
    with pytest.raises(ValueError, match="must divide expand"):
        Mamba3(50, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="u must have shape"):
        Mamba3(32, rngs=nnx.Rngs(0))(np.ones((3, 31)))
