"""The manual's pages, and the Python examples in each."""

import functools
import re

import jax
from folders import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = {
    page.name: examples
    for page in PAGES
    if (examples := re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))
}
# The `test` extra installs these, but a GPU machine may lack them. An example that imports one is a test of its own.
FRAMEWORKS = ("equinox", "haiku", "keras")


def framework_of(example):
    return next((name for name in FRAMEWORKS if f"import {name}" in example), None)


def run(code, names):
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        exec(code, names)
    return names


@functools.cache
def names_in(page):
    examples = EXAMPLES[page]
    if page == "existing-models.md":
        examples = [example for example in examples if not framework_of(example)]
    return run("\n".join(examples), {})
