"""Compiles for an H100 that is not there, and prints what tests/runtime/test_ahead_of_time.py checks.

It needs JAX's CUDA plugin, but no GPU and no driver.
"""

import functools
import json
import pathlib
import re

import jax
import numpy as np
from accuracy import with_gradients
from jax.experimental import topologies
from operations import OPERATIONS

import oajax

H100 = """
gpu_device_info {
  threads_per_block_limit: 1024  threads_per_warp: 32  threads_per_core_limit: 2048
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448  shared_memory_per_core: 233472
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  memory_bandwidth: 3352320000000  l2_cache_size: 52428800  device_memory_size: 84978434048
  registers_per_core_limit: 65536  registers_per_block_limit: 65536
  cuda_compute_capability { major: 9 }
}
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
"""


def calls_that_write_into_a_slice(text):
    """XLA has fused such a call with the update, and hands the kernel the slice itself."""
    fusions = [body for body in text.split("\n\n") if "ENTRY" not in body and "oajax_launch" in body]
    return sum("dynamic-update-slice(" in body and "fusion(" not in body for body in fusions)


def in_place(operation):
    """Puts the result, or else the gradient, where the first operand was in a stack."""

    def program(stack, batched, shared):
        def function(x):
            return operation.on("cuda")([x, *batched], shared)

        out, (gradient,) = with_gradients(function)((stack[1],), function(stack[0]))
        return stack.at[1].set(out if out.shape == gradient.shape else gradient)

    (first, *batched), shared = operation.inputs(2)
    return program, (jax.ShapeDtypeStruct((2, *first.shape), first.dtype), batched, shared)


def placed(inputs, device):
    sharding = jax.sharding.SingleDeviceSharding(device)
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), inputs)


def lower(function, inputs, device):
    return jax.jit(function).lower(*placed(inputs, device))


def temporaries(function, shapes, device):
    """In GiB, for the value and gradients of a loss."""
    inputs = [jax.ShapeDtypeStruct(shape, "bfloat16") for shape in shapes]
    run = jax.value_and_grad(lambda inputs: function(*inputs).astype("float32").var())
    return lower(run, (inputs,), device).compile().memory_analysis().temp_size_in_bytes / 2**30


def expert_layers(x, *weights):
    for router, up, down in zip(weights[::3], weights[1::3], weights[2::3], strict=True):
        x = oajax.moe_experts(x, *oajax.moe_route(x @ router, 8), up, down)
    return x


def tied_head(x, embedding):
    return oajax.linear_cross_entropy(x, embedding.T, x.argmax(1))


def fused_calls_of_a_scanned_head(device):
    """The `scan` stacks each step's gradient of the weight, to which the second chunk adds in place."""

    def loss(xs, weight):
        def step(total, x):
            return total + oajax.linear_cross_entropy(x, weight, x.argmax(1), reduction="sum"), None

        return jax.lax.scan(step, 0.0, xs)[0]

    inputs = [jax.ShapeDtypeStruct(shape, "bfloat16") for shape in ((2, 8192, 256), (256, 1024))]
    return lower(jax.grad(loss, (0, 1)), inputs, device).compile().as_text().count("calls=%dynamic-slice-fusion")


def decoding_temporaries(device):
    """Of the loop in docs/serving.md, over the size of one of its matrices. A pool is as large."""
    page = (pathlib.Path(__file__).parents[2] / "docs/serving.md").read_text(encoding="utf-8")
    (loop,) = (code for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "def extend" in code)
    exec(loop, names := {"functools": functools, "jax": jax, "jnp": jax.numpy, "np": np, "oajax": oajax})
    matrix, norm, pool = (jax.ShapeDtypeStruct(x, "bfloat16") for x in ((4096, 4096), (4096,), (256, 16, 64, 64)))
    layer = dict.fromkeys([*"qkvo", "gate", "up", "down"], matrix) | {"attention_norm": norm, "mlp_norm": norm}
    weights, ones = {"embedding": matrix, "norm": norm, "layers": [layer] * 2}, np.ones(8, "i4")
    inputs = (weights, [[pool, pool]] * 2, np.zeros((8, 32), "i4"), ones, ones, np.zeros((4, 2), "u4"), {})
    step = names["decode"].lower(*placed(inputs, device)).compile()
    return step.memory_analysis().temp_size_in_bytes / (2 * matrix.size)


def eight_bit_temporaries(device):
    """Of a step that writes and reads an eight-bit cache, and multiplies by a matrix of that size, over that size."""

    def step(pool, weight, rows, table, lengths):
        pool = jax.tree.map(lambda pages, new: pages.at[table[:, 0], 5].set(new), pool, oajax.quantize(rows, (128,)))
        heads = oajax.paged_attention(rows[:, None], pool, pool, table, lengths)
        return pool, oajax.linear(heads.reshape(8, 1024), weight)

    pool = jax.eval_shape(lambda: oajax.quantize(jax.numpy.zeros((4096, 16, 8, 128)), (128,)))
    weight = jax.eval_shape(lambda: oajax.quantize(jax.numpy.zeros((1024, 65536)), (128, 128)))
    inputs = pool, weight, jax.ShapeDtypeStruct((8, 8, 128), "bfloat16"), np.zeros((8, 32), "i4"), np.ones(8, "i4")
    compiled = jax.jit(step, donate_argnums=0).lower(*placed(inputs, device)).compile()
    return compiled.memory_analysis().temp_size_in_bytes / pool.values.size


def copies_under_lora(device):
    """The temporaries of a gradient through eight frozen matrices, over the size of one dequantized copy."""

    def loss(x, weights):
        return functools.reduce(lambda x, weight: jax.numpy.tanh(oajax.linear(x, weight)), weights, x).sum()

    weight = jax.eval_shape(lambda: oajax.quantize(jax.numpy.zeros((8192, 8192)), (128, 128)))
    inputs = jax.ShapeDtypeStruct((256, 8192), "bfloat16"), [weight] * 8
    compiled = lower(jax.grad(loss), inputs, device).compile()
    return compiled.memory_analysis().temp_size_in_bytes / (2 * weight.values.size)


def launches_of_a_flat_layer(device):
    """What one more call of `paged_attention` on the same starts adds."""

    def launches(layers):
        def model(query, pool, table, lengths, starts):
            for _ in range(layers):
                query = oajax.paged_attention(query, pool, pool, table, lengths, query_starts=starts)
            return query

        floats = [jax.ShapeDtypeStruct(shape, "bfloat16") for shape in ((1087, 16, 128), (4096, 16, 8, 128))]
        text = lower(model, (*floats, *(np.zeros(x, "i4") for x in ((64, 256), 64, 65))), device).compile().as_text()
        return len(re.findall(r" (?:fusion|custom-call|copy|while)\(", text.partition("ENTRY")[2]))

    return (launches(4) - launches(2)) / 2


if __name__ == "__main__":
    (device,) = topologies.get_topology_desc("h100", "cuda", target_config=H100, topology="1x1x1").devices
    texts = {name: lower(*in_place(operation), device).compile().as_text() for name, operation in OPERATIONS.items()}
    report = {
        "fused": {name: calls_that_write_into_a_slice(text) for name, text in texts.items()},
        "architectures": sorted({found for text in texts.values() for found in re.findall(r"-arch (sm_\w+)", text)}),
    }
    layer = [(2048, 8), (8, 2048, 1536), (8, 768, 2048)]
    report["experts"] = [temporaries(expert_layers, [(16384, 2048), *layer * count], device) for count in (1, 2)]
    report["head"] = temporaries(tied_head, [(16384, 2048), (128256, 2048)], device)
    report["fused"]["scanned head"] = fused_calls_of_a_scanned_head(device)
    report["decoding"] = decoding_temporaries(device)
    report["flat"] = launches_of_a_flat_layer(device)
    report["eight bits"] = eight_bit_temporaries(device), copies_under_lora(device)
    print(json.dumps(report))
