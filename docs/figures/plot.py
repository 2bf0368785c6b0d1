"""Draws the figures of performance.md from the saved benchmarks. It needs matplotlib."""

import json
import pathlib

import matplotlib.pyplot as plt

HERE = pathlib.Path(__file__).parent
LENGTHS = (1024, 4096, 16384)


def attention_by_length() -> plt.Figure:
    results = json.loads((HERE / "benchmark.json").read_text())["results"]
    by_row = {(result["row"], result["pass"]): result for result in results}
    figure, panels = plt.subplots(1, 2, figsize=(8, 3.2), sharey=True, layout="constrained")
    for panel, name in zip(panels, ("forward", "f+b"), strict=True):
        rows = [by_row[f"attention {16384 // length}x{length}x16/16x128 bfloat16", name] for length in LENGTHS]
        for who in ("oajax", "FA3", "cuDNN"):
            rates = [row["flops"] / row["seconds"][who] / 1e12 for row in rows]
            panel.plot(list(map(str, LENGTHS)), rates, "o-", label=who)
        panel.set(title=name, xlabel="length", ylim=(0, 700))
    panels[0].set_ylabel("TFLOP/s")
    panels[0].legend(loc="lower right")
    return figure


def softmax_by_length() -> plt.Figure:
    report = json.loads((HERE / "sweep.json").read_text())
    figure, panels = plt.subplots(1, 2, figsize=(8, 3.2), sharey=True, layout="constrained")
    for panel, dtype in zip(panels, ("float32", "bfloat16"), strict=True):
        rows = [result for result in report["results"] if result["row"].split()[2] == dtype]
        for who in ("oajax", "jax.nn"):
            shares = [100 * row["bytes"] / row["seconds"][who] / report["copy_rate"] for row in rows]
            panel.semilogx([int(row["row"].split()[1]) for row in rows], shares, ".-", base=2, label=who)
        panel.set(title=f"f+b, {dtype}", xlabel="row length", ylim=(0, 110))
    panels[0].set_ylabel("% of the copy rate")
    panels[0].legend(loc="lower right")
    return figure


plt.rcParams["svg.fonttype"] = "none"
for draw in (attention_by_length, softmax_by_length):
    draw().savefig(HERE / f"{draw.__name__.replace('_', '-')}.svg", metadata={"Date": None})
