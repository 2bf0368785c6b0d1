"""The notebooks and the Python examples in the docs run."""

import pathlib
import re

import jax
import pytest

ROOT = pathlib.Path(__file__).parents[1]
EXAMPLES = {
    page.name: examples
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (examples := re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))
}


@pytest.mark.parametrize("page", EXAMPLES)
def test_examples(page):
    assert "assert " in "".join(EXAMPLES[page]), "a page's examples should check a result"
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        exec("\n".join(EXAMPLES[page]), {})


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_notebook(path):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    notebook = nbclient.NotebookClient(nbformat.read(path, as_version=4)).execute()
    assert all(cell.execution_count for cell in notebook.cells if cell.cell_type == "code")
