"""Draws attention-by-length.svg from the saved benchmark. It needs matplotlib."""

import json
import pathlib

import matplotlib.pyplot as plt

HERE = pathlib.Path(__file__).parent
LENGTHS = (1024, 4096, 16384)

results = json.loads((HERE / "h100-attention.json").read_text())["results"]
by_row = {(result["row"], result["pass"]): result for result in results}
plt.rcParams["svg.fonttype"] = "none"
figure, panels = plt.subplots(1, 2, figsize=(8, 3.2), sharey=True, layout="constrained")
for panel, name in zip(panels, ("forward", "f+b"), strict=True):
    rows = [by_row[f"attention {16384 // length}x{length}x16/16x128 bfloat16", name] for length in LENGTHS]
    for who in ("oajax", "FA3", "cuDNN"):
        panel.plot(
            list(map(str, LENGTHS)), [row["flops"] / row["seconds"][who] / 1e12 for row in rows], "o-", label=who
        )
    panel.set(title=name, xlabel="length", ylim=(0, 700))
panels[0].set_ylabel("TFLOP/s")
panels[0].legend(loc="lower right")
figure.savefig(HERE / "attention-by-length.svg", metadata={"Date": None})
