"""The bytes to train on."""

import ast
import pathlib
import sysconfig

import numpy as np

_DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef)


def load_text(path: pathlib.Path | None, least: int) -> np.ndarray:
    """A file's bytes, mapped instead of read, or else the standard library's docstrings."""
    if path is None:
        return np.frombuffer(_docstrings(), np.uint8)
    try:
        with path.open("rb") as file:
            size = file.seek(0, 2)
            if size < least:
                raise SystemExit(f"oajax: {path} has {size} bytes, and training needs at least {least}")
            return np.memmap(file, np.uint8, "r")
    except OSError as error:
        raise SystemExit(f"oajax: cannot read {path}: {error.strerror or error}") from None


def _docstrings() -> bytes:
    modules = sorted(pathlib.Path(sysconfig.get_path("stdlib")).glob("*.py"))
    nodes = (node for module in modules for node in ast.walk(ast.parse(module.read_bytes())))
    texts = (ast.get_docstring(node) for node in nodes if isinstance(node, _DOCUMENTED))
    return "\n\n".join(filter(None, texts)).encode(errors="replace")
