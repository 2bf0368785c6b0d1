"""The notebooks and the Python examples in the docs run, and their links lead somewhere."""

import inspect
import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from folders import ROOT
from manual import EXAMPLES, PAGES, names_in
from operations import assert_close

import oajax.flax


@pytest.mark.parametrize("page", EXAMPLES)
def test_examples(page):
    assert "assert " in "".join(EXAMPLES[page]), "a page's examples should check a result"
    names_in(page)


def test_links():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\(([\w./-]+)#?([\w-]*)\)", page.read_text(encoding="utf-8")):
            assert (page.parent / path).exists(), (page.name, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", (page.parent / path).read_text(encoding="utf-8"), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings], (
                    page.name,
                    anchor,
                )


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_notebook(path, monkeypatch):
    import nbclient
    import nbformat

    if path.stem == "5-equal-bits" and jax.default_backend() == "cpu":  # Compiling is most of its time there.
        monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    notebook = nbformat.read(path, as_version=4)
    assert all(cell.outputs for cell in notebook.cells if "plt.show" in cell.source), "it should be saved with outputs"
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": path.parent}}).execute()
    assert all(cell.execution_count for cell in notebook.cells if cell.cell_type == "code")


def test_every_public_name_has_a_docstring_and_a_definition():
    for module in (oajax, oajax.flax):
        for name in module.__all__:
            assert len(getattr(module, name).__doc__) > 40, name
    operations = {name for name in oajax.__all__ if getattr(oajax, name).__class__ is types.FunctionType}
    assert operations - set(oajax.reference.__all__) == {
        "batch_invariant",
        "check_invariant",
        "explain",
        "export_checks",
        "plan_for",
        "status",
    }


def test_the_api_index_has_the_first_sentence_of_every_docstring():
    listed = re.findall(r"^\| `(oajax\.[\w.]+)` \| (.*) \|$", (ROOT / "docs/api.md").read_text("utf-8"), re.MULTILINE)
    assert dict(listed) == {
        f"{module.__name__}.{name}": re.split(r"(?<=\.)\s", inspect.getdoc(getattr(module, name)))[0]
        for module in (oajax, oajax.flax)
        for name in module.__all__
    }


def test_the_walk_quotes_its_kernel_in_order():
    kernel = (ROOT / "kernels/attention/portable/forward.cu").read_text("utf-8")
    quotes = re.findall(r"```cpp\n(.*?)```", (ROOT / "docs/kernel-walk.md").read_text("utf-8"), re.DOTALL)
    places = [kernel.index(quote) for quote in quotes]
    assert len(places) > 5 and places == sorted(places)


@pytest.mark.parametrize("model", ["Mixtral", "Qwen3", "DeepSeek-V2", "DeepSeek-V3", "gpt-oss"])
def test_the_settings_of_well_known_models_give_the_outputs_of_transformers(model):
    page, stored = names_in("moe.md"), np.load(ROOT / "tests/data/expert_layers.npz")
    arrays = {key.split("/")[1]: jnp.asarray(stored[key], "f4") for key in stored if key.startswith(f"{model}/")}
    layer = oajax.flax.MoE(8, 6, len(arrays["experts.down_proj"]), **page["SETTINGS"][model], rngs=nnx.Rngs(0))
    page["load_weights"](layer, arrays)
    with jax.default_matmul_precision("highest"):
        out, balance_loss = jax.jit(oajax.flax.MoE.__call__)(layer, stored["x"], np.arange(24) < 20)
    assert_close(out[:20], stored[f"{model} output"][:20])
    if model == "Mixtral":
        assert_close(layer.k * balance_loss, stored["Mixtral balance loss"])
