import collections
import dataclasses
import functools
import importlib.util
import json
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from operations import assert_close

import oajax
from oajax import _bench
from oajax._bench import (
    attention,
    decoding,
    eight_bit_decoding,
    eight_bits,
    grpo,
    jla,
    layers,
    mamba3,
    measure,
    moe,
    ring,
    sample,
    serving,
    softmax,
    steps,
    survey,
    transformer,
)
from oajax._cli import bench, main
from oajax._cli.text import load_text
from oajax._models import llama
from oajax._models.hybrid import byte_model
from oajax._models.hybrid_layers import Common

WINDOWS = np.random.default_rng(0).integers(0, 256, (2, 65))


@pytest.fixture(autouse=True)
def without_jla(monkeypatch):
    monkeypatch.setattr(jla, "can_run", lambda: False)  # Its kernels do not take the small shapes here.


@functools.cache
def small_model(implementation):
    return nnx.jit(
        lambda: byte_model(32, 8, Common(dtype=jnp.float32, implementation=implementation, rngs=nnx.Rngs(0)))
    )()


@jax.jit
def loss_and_gradient(model):
    return jax.tree.leaves(jax.value_and_grad(lambda model: model.loss(WINDOWS)[0])(model))


def test_the_demo_learns_and_samples(tmp_path, capsys):
    (tmp_path / "text").write_bytes("\ufeffthe quick brown föx\r\n".encode("utf-16") * 50)
    with jax.numpy_dtype_promotion("standard"):  # for optax
        main(["demo", "--text", str(tmp_path / "text"), "--steps", "20"])
    output = capsys.readouterr().out
    losses = list(map(float, re.findall(r"loss (\S+) .* tokens/s", output)))
    assert len(losses) == 10 and losses[-1] < losses[0] / 2
    assert f"implementation: {oajax.status().implementation}" in output and "sample:" in output


@pytest.mark.parametrize(("content", "message"), [(None, "cannot read"), (b"", "has 0 bytes"), (b"hi", "has 2 bytes")])
def test_an_unusable_text_gets_one_line(tmp_path, content, message):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    with pytest.raises(SystemExit, match=f"^oajax: .*{message}.*$"):
        main(["demo", "--text", str(tmp_path / "text")])


def test_the_default_text_is_real():
    assert bytes(load_text(None, 0)).count(b" the ") > 1000


@pytest.mark.usefixtures("portable_tier")
def test_the_model_has_kernels_for_all_five_operations_in_both_passes():
    calls = oajax.explain(loss_and_gradient, small_model(None))
    assert collections.Counter(call.kernels[0] for call in calls) == {
        "oajax_attention_forward": 1,
        "oajax_attention_backward_one_tile": 1,
        "oajax_mamba3_prepare": 2,
        "oajax_softmax_forward": 2,
        "oajax_cross_entropy_measure": 1,  # masked, a router's, and the loss's
        "oajax_softmax_backward": 2,
        "oajax_cross_entropy_backward": 1,
        "oajax_route_weights": 1,
        "oajax_route": 1,
        "oajax_route_gradient": 2,
        "oajax_place_routes": 1,
        "oajax_combine": 2,
        "oajax_schedule_groups": 2,
        "oajax_experts_up": 1,
        "oajax_experts_backward": 1,
        "oajax_gemm": 2,
    }


def test_the_model_on_kernels_follows_jnp():
    with jax.default_matmul_precision("highest"):
        assert_close(*(loss_and_gradient(small_model(name)) for name in ("cuda", "xla")))


def test_steps_through_the_caches_give_the_logits_of_a_whole_sequence():
    @jax.jit
    def both(model, tokens):
        def step(caches, position):
            return model.step(caches, tokens[:, position], position)[::-1]

        return jax.lax.scan(step, model.start(*tokens.shape), jnp.arange(64))[1].swapaxes(0, 1), model(tokens)[0]

    with jax.default_matmul_precision("highest"):
        assert_close(*both(small_model(None), WINDOWS[:, :64]))


def test_importing_oajax_imports_no_extra():
    program = "import sys, oajax; print(*{'cupy', 'flax', 'optax'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == ""


def test_a_missing_extra_comes_with_its_command(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(SystemExit, match="pip install flax optax tqdm"):
        main(["demo"])


def test_info(capsys):
    main(["info"])
    output = capsys.readouterr().out
    assert jax.__version__ in output and oajax.status().reason in output


def measured(case):
    return measure.prepare_case(lambda: case)()


def test_bench_lists_and_selects_rows(capsys):
    main(["bench", "--list", "moe_route_weights 65536x128"])
    assert capsys.readouterr().out == "moe_route_weights 65536x128 top 8\n"
    assert len({row.name for row in bench.ROWS}) == len(bench.ROWS)
    with pytest.raises(SystemExit, match="no row's name contains 'nonsense'"):
        main(["bench", "nonsense"])


def test_bench_compiles_ahead_but_never_while_it_times(monkeypatch):
    compiled = []
    monkeypatch.setattr(bench, "_ROWS_PER_JOB", 2)
    monkeypatch.setattr(bench, "_prepare", lambda row: compiled.append(row) or -row)
    seen = [(row, prepared.result(0), len(compiled)) for row, prepared in bench._compiled_ahead([*range(6)], jobs=2)]
    assert seen == [(0, 0, 4), (1, -1, 4), (2, -2, 4), (3, -3, 4), (4, -4, 6), (5, -5, 6)]


def test_xla_is_a_peer_wherever_it_may_beat_cudnn():
    long, short = attention.Attention(4, 4096, 16, 16, 128), attention.Attention(4096, 32, 8, 8, 64)
    odd, wide = dataclasses.replace(long, length=4095), dataclasses.replace(long, dtype="float32")
    assert ["jax.nn" in row._peers() for row in (long, short, odd, wide)] == [False, True, True, True]


def test_a_row_goes_on_without_the_gradient_that_cudnn_lacks():
    even, odd = (attention.Attention(1, length, 1, 1, 8, causal=False, keys=4).build() for length in (2, 1))
    assert (even.peers_may_refuse, odd.peers_may_refuse) == (False, True)


def test_the_survey_covers_every_kind_of_attention_and_runs_only_by_name(capsys):
    rows = survey.ATTENTION
    lengths = {length for row in rows for length in (row.length, row.keys or row.length)}
    assert len(set(rows)) >= 60 and (min(lengths), max(lengths)) == (1, 65536)
    assert {row.dtype for row in rows} == {"bfloat16", "float16", "float32"}
    for option in ("causal", "window", "documents", "filled", "random_mask", "bias", "keys"):
        assert {bool(getattr(row, option)) for row in rows} == {False, True}, option
    main(["bench", "--list", "attention"])
    assert "survey" not in capsys.readouterr().out
    main(["bench", "--list", "survey attention"])
    assert len(capsys.readouterr().out.splitlines()) == len(rows)


def test_the_survey_is_summarized_against_each_peer_and_the_fastest():
    times = {"survey attention a": (2, 1, 9), "survey attention b": (1, 3, 2), "survey attention c": (1, 8, 8)}
    results = [
        {"row": row, "pass": "f+b", "seconds": dict(zip(("oajax", "cuDNN", "jax.nn"), seconds, strict=True))}
        for row, seconds in (times | {"attention d": (9, 1, 1)}).items()
    ]
    assert list(survey.summarize(results)) == [
        "survey of attention f+b beside cuDNN, 3 rows: median 3.00x, worst 0.50x (a)",
        "survey of attention f+b beside jax.nn, 3 rows: median 4.50x, worst 2.00x (b)",
        "survey of attention f+b beside the fastest, 3 rows: median 2.00x, worst 0.50x (a)",
    ]


@pytest.mark.parametrize("options", [{"keys": 9, "filled": 5}, {"keys": 3, "random_mask": True, "bias": True}])
def test_the_survey_names_a_peer_that_refuses(options, monkeypatch):
    monkeypatch.setattr(measure, "time_in_turns", lambda calls: (dict.fromkeys(calls, 1e-3), "wall"))
    case = survey.surveyed(attention.Attention(2, 7, 2, 1, 12, "float32", causal=False, **options)).build()
    peers = {"another": lambda *_: jnp.ones(2) + jnp.ones(3)} | case.peers
    result = measured(dataclasses.replace(case, peers=peers))[-1]
    assert set(result["seconds"]) == {"oajax", "jax.nn"} and "another refuses" in bench.describe(result, copy_rate=1e12)
    with pytest.raises(TypeError, match="incompatible shapes"):
        measured(dataclasses.replace(case, peers=peers, peers_may_refuse=False))


def test_bench_refuses_to_time_a_wrong_result():
    case = attention.Attention(1, 40, 2, 1, 16, "float32").build()
    wrong = dataclasses.replace(case, ours=lambda *arguments: 1.1 * case.ours(*arguments))
    with jax.numpy_dtype_promotion("standard"), pytest.raises(measure.WrongResult, match=r"forward, against jax\.nn"):
        measured(wrong)


@pytest.mark.parametrize(
    "row", [mamba3.Mamba3(1, 9), mamba3.siso_core(1, 9), mamba3.step(2, 2)], ids=lambda row: row.name
)
def test_bench_checks_and_reports_each_pass(row, monkeypatch):
    monkeypatch.setattr(
        measure, "time_in_turns", lambda calls: ({who: len(call()) * 1e-3 for who, call in calls.items()}, "wall")
    )
    results = measured(case := row.build())
    assert [result["pass"] for result in results] == ["forward", "f+b"][: 1 + case.backward]
    assert ("1.00x xla" in bench.describe(results[0], copy_rate=1e12)) == bool(case.peers)


@pytest.mark.parametrize(
    ("row", "peers"),
    [
        (layers.expert_layer(8, 16, 8, experts=4, slots=2), {"five steps", "bare products"}),
        (layers.expert_layer(1, 16, 8, experts=4, slots=2), {"five steps"}),
        (layers.head(8, 16, 100, "mean"), {"two calls", "bare products"}),
        (layers.dense_layer(8, 16, 8), {"jnp", "jnp apart"}),
        (layers.frozen_head(8, 16, 100), {"two calls", "bare products"}),
        (layers.token_loss(8, 16, 100, valid=5), {"stock", "bare products"}),
        (serving.mixed(2, 5, 32), {"two calls"}),
        (serving.shared_prompt(2, 3, 32, 16), {"one call"}),
        (sample.sample(2, 100, "top-p"), {"xla", "stock"}),
        (eight_bits.eight_bits(layers.expert_layer(1, 16, 8, 4, 2), 2, (8, 8)), {"dequantize first", "bfloat16"}),
        (ring.balance(2, (1, 16, 2, 16), oajax.reference.dot_product_attention), {"cuDNN", "device 0", "device 1"}),
    ],
    ids=["experts", "decoding", "head", "dense", "frozen", "token loss", "flat", "prompt", "sample", "fp8", "ring"],
)
def test_bench_checks_a_layer_against_its_steps(row, peers, monkeypatch):
    monkeypatch.setattr(measure, "time_in_turns", lambda calls: (dict.fromkeys(calls, 1e-3), "wall"))
    assert set(measured(row.build())[-1]["seconds"]) == {"oajax", *peers}


def test_bench_reports_one_step_of_decoding_for_each_contender(monkeypatch):
    monkeypatch.setattr(decoding, "in_threads", jax.tree.map)  # A thread would not see the context below.
    monkeypatch.setattr(decoding, "jax_nn_cudnn", jax.nn.dot_product_attention)
    monkeypatch.setattr(measure, "time_in_turns", lambda calls: (dict.fromkeys(calls, 8.0), "wall"))
    small = {"layers": 1, "heads": 2, "key_heads": 1, "dim": 16, "hidden": 8, "width": 16, "vocabulary": 64}
    sizes = dataclasses.replace(_bench.QWEN3, **small, batch=2, length=32)
    with jax.numpy_dtype_promotion("standard"):
        greedy, top_p = bench._prepare(bench.ModelRow("small", "decoding", sizes))()
        monkeypatch.setattr(eight_bit_decoding, "in_threads", jax.tree.map)
        (quantized,) = bench._prepare(bench.ModelRow("small", "eight_bit_decoding", sizes))()
    assert quantized["seconds"] == {"oajax": 1, "bfloat16": 1, "stock": 1}
    assert greedy["seconds"] == top_p["seconds"] == {"oajax": 1, "invariant": 1, "stock": 1}


@pytest.mark.parametrize("kind", ["top-p", "top-k"])
def test_the_stock_sampler_keeps_the_tokens_that_we_keep(kind):
    case, row = sample.sample(1, 1, kind).build(), np.random.default_rng(0).permutation(60).astype("f4") / 100
    ours, stock = (case.peers[who](np.tile(row, (2000, 1)), *case.constants) for who in ("xla", "stock"))
    assert set(ours[0].tolist()) == set(stock[0].tolist()) != set(range(60))
    assert_close(np.unique(ours[1]), np.unique(stock[1]))


def test_bench_goes_on_past_a_row_that_fails(tmp_path, monkeypatch):
    def prepare(row):
        if "x128" in row.name:
            raise measure.WrongResult("off by 1")
        return lambda: [{"pass": "forward", "clock": "wall", "seconds": {"oajax": 1}, "flops": None, "bytes": None}]

    status = dataclasses.replace(oajax.status(), implementation="cuda")
    monkeypatch.setattr(oajax, "status", lambda: status)
    monkeypatch.setattr(bench, "_copy_rate", lambda: 1e12)
    monkeypatch.setattr(bench, "_prepare", prepare)
    with pytest.raises(SystemExit, match=r"^oajax: moe_plan 65536x128 top 8 failed: off by 1$"):
        main(["bench", "moe_plan", "--json", str(tmp_path / "out.json")])
    results = json.loads((tmp_path / "out.json").read_text())["results"]
    assert [result["row"] for result in results] == ["moe_plan 65536x256 top 8"]


@pytest.mark.parametrize(("dtype", "is_a_peer"), [("bfloat16", True), ("float32", False)])
def test_flash_attention_3_gets_only_the_dtypes_that_it_takes(dtype, is_a_peer, tmp_path, monkeypatch):
    (tmp_path / "flash_attn3_jax.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    assert ("FA3" in attention.Attention(1, 8, 1, 1, 128, dtype).build().peers) == is_a_peer


def test_bench_says_when_the_model_does_not_fit():
    steps.require_room(74 * 2**30, {"bytes_limit": 75 * 2**30})
    with pytest.raises(SystemExit, match=r"needs 74\.0 GiB, and JAX may use 59\.0 GiB.*MEM_FRACTION"):
        steps.require_room(74 * 2**30, {"bytes_limit": 59 * 2**30})


@pytest.mark.gpu
def test_bench_writes_json(tmp_path):
    main(["bench", "moe_route_weights 65536x128", "--json", str(tmp_path / "out.json")])
    report = json.loads((tmp_path / "out.json").read_text())
    assert [(result["pass"], set(result["seconds"])) for result in report["results"]] == [
        (name, {"oajax", "xla"}) for name in ("forward", "f+b")
    ]


@pytest.mark.parametrize(
    "row",
    [
        *(step(9, 16, 2) for step in (moe.route, moe.sort)),
        *(step(9, 2, 8, experts=4) for step in (moe.dispatch, moe.combine)),
        softmax.cross_entropy(3, 1000),
    ],
    ids=lambda row: row.name,
)
def test_the_peers_compute_what_we_do(row):
    case = row.build()
    for name, peer in case.peers.items():
        measure.check(*(jax.jit(function)(*case.inputs, *case.constants) for function in (case.ours, peer)), name)


@pytest.mark.parametrize("kind", [{"experts": 4, "slots": 2}, {"documents": 5}], ids=["experts", "packed"])
def test_the_transformers_contenders_compute_the_same(monkeypatch, kind):
    monkeypatch.setattr(transformer, "_CAPACITY", 2)  # room for every route
    row = llama.Sizes(1, 1, 16, hidden=8, heads=2, width=16, vocabulary=256, **kind)
    parameters = jax.tree.map(lambda x: x.astype("float32"), llama.initialize(row))
    ours, stock = (transformer.contenders(row)[who] for who in ("oajax", "stock"))
    run = jax.jit(jax.value_and_grad(transformer.loss), static_argnums=(2, 3))
    with jax.default_matmul_precision("highest"), jax.numpy_dtype_promotion("standard"):
        without_cudnn = stock._replace(attend=jax.nn.dot_product_attention)
        assert_close(*(run(parameters, WINDOWS[:, :17], row, operations) for operations in (ours, without_cudnn)))


def test_bench_checks_and_reports_a_grpo_step(monkeypatch):
    monkeypatch.setattr(grpo, "in_threads", jax.tree.map)  # A thread would not see the context below.
    monkeypatch.setattr(measure, "time_in_turns", lambda calls: (dict.fromkeys(calls, 1.0), "wall"))
    monkeypatch.setitem(
        grpo.CONTENDERS, "stock", grpo.CONTENDERS["stock"]._replace(attend=jax.nn.dot_product_attention)
    )
    small = {"layers": 2, "heads": 2, "key_heads": 1, "dim": 16, "hidden": 8, "width": 16, "vocabulary": 64}
    sizes = dataclasses.replace(_bench.QWEN3, **small, batch=2, length=32)
    with jax.numpy_dtype_promotion("standard"):
        (result,) = bench._prepare(bench.ModelRow("small", "grpo", sizes))()
    assert set(result["seconds"]) == {"oajax", "invariant", "stock"}
