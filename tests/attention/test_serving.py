"""The loop of docs/serving.md on a trained model, and paged caches on several devices."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType
from manual import EXAMPLES
from meshes import each_kind, make_mesh, run_sharded
from operations import assert_close
from paged_cases import paged_attention, random_call

from oajax import reference

CALL = random_call([100, 3, 77, 50], heads=8, key_heads=4, dim=16, dtype="float32")
HEADS = P(None, None, "model")
attend = functools.partial(paged_attention, precision="highest")


@pytest.fixture
def page():
    """What the page's examples define."""
    names = {}
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        exec("\n".join(EXAMPLES["serving.md"]), names)
        yield names


@pytest.mark.slow
def test_greedy_decoding_of_smollm2_from_pages_gives_the_tokens_of_the_whole_pass(page):
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file
    from tokenizers import Tokenizer

    download = functools.partial(hf_hub_download, "HuggingFaceTB/SmolLM2-135M-Instruct")
    stored, tokenizer = (
        load_file(download("model.safetensors")),
        Tokenizer.from_file(download("tokenizer.json")).compile(),
    )
    paths = {name: f"self_attn.{name}_proj" for name in "qkvo"}
    paths |= {name: f"mlp.{name}_proj" for name in ("gate", "up", "down")}
    paths |= {"attention_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}

    def layer(i):
        arrays = {name: stored.pop(f"model.layers.{i}.{path}.weight") for name, path in paths.items()}
        return {name: jnp.asarray(x.T, "float32") for name, x in arrays.items()}

    questions = ["What is the capital of France?", "Name the planets of the solar system, in order from the Sun."]
    prompts = [tokenizer.encode(f"<|im_start|>user\n{x}<|im_end|>\n<|im_start|>assistant\n").ids for x in questions]
    with jax.default_device(jax.devices("cpu")[0]):
        weights = {
            "embedding": jnp.asarray(stored["model.embed_tokens.weight"], "float32"),
            "norm": jnp.asarray(stored["model.norm.weight"], "float32"),
            "layers": [layer(i) for i in range(30)],
        }
        answers = page["generate"](weights, prompts, 24, jax.random.key(0), temperature=0.0)
        for prompt, answer in zip(prompts, answers, strict=True):
            np.testing.assert_array_equal(page["whole_pass"](weights, np.append(prompt, answer[:-1]))[-24:], answer)
    assert "Paris" in tokenizer.decode(answers[0].tolist())


@pytest.mark.gpu
def test_a_step_holds_no_copy_of_a_layers_cache(page):
    pool = jax.ShapeDtypeStruct((4096, 16, 2, 64), "float32")
    table, ones = np.zeros((8, 512), "i4"), np.ones(8, "i4")
    keys = jax.random.split(jax.random.key(0), 4)
    step = page["decode"].lower(page["weights"], [[pool, pool]] * 3, table, ones, ones, keys, {}).compile()
    assert step.memory_analysis().temp_size_in_bytes < 4 * pool.size


@pytest.mark.usefixtures("host_executor")
class TestSharding:
    def run(self, function, mesh, *specs):
        """The shares of the pool and of the queries that the kernels get, and the collectives."""
        result, calls, collectives = run_sharded(function, tuple(CALL), mesh, specs)
        assert_close(result, reference.paged_attention(*CALL, precision="highest"))
        sizes = {tuple(map(math.prod, shapes[:3])) for _, shapes in calls}
        ((keys, _, queries),) = sizes
        return CALL.key_pages.size / keys, CALL.query.size / queries, collectives

    @each_kind
    def test_over_key_heads(self, kind):
        assert self.run(attend, make_mesh(kind, kind), HEADS, HEADS, HEADS, P(), P()) == (2, 2, set())

    def test_over_the_batch_too_where_the_shards_are_known(self):
        mesh = make_mesh(AxisType.Explicit, AxisType.Explicit)
        assert self.run(attend, mesh, P("data", None, "model"), HEADS, HEADS, P("data"), P("data")) == (2, 4, set())

    @each_kind
    def test_the_pool_is_neither_copied_nor_moved_for_the_queries_sake(self, kind):
        pools, _, _ = self.run(attend, make_mesh(kind, kind), P("model"), HEADS, HEADS, P("model"), P("model"))
        assert pools == 2

    def test_an_auto_mesh_does_not_copy_a_replicated_pool(self):
        assert self.run(attend, make_mesh(AxisType.Auto), P("data"), P(), P(), P("data"), P("data"))[0] == 1

    @pytest.mark.parametrize("implementation", [None, "xla"])
    def test_in_jnp(self, implementation):
        mesh = make_mesh(AxisType.Explicit, AxisType.Explicit)
        function = functools.partial(attend, implementation=implementation)
        specs = (P("data", None, "model"), HEADS, HEADS, P("data"), P("data"))
        assert_close(run_sharded(function, tuple(CALL), mesh, specs)[0], attend(*CALL))

    def test_a_pool_that_is_sharded_over_its_pages_is_refused(self):
        with pytest.raises(ValueError, match=r"key_pages may be sharded only over its key heads.*shard_map"):
            self.run(attend, make_mesh(AxisType.Explicit), P(), P("data"), P("data"), P(), P())
