"""The command line: `oajax demo | bench | info`."""

import argparse
import importlib
import pathlib
from collections.abc import Sequence

from oajax._cli.extras import require_demo_extra


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="oajax", description="Fast, reproducible CUDA kernels for JAX.")
    commands = parser.add_subparsers(dest="command", required=True)

    demo = commands.add_parser("demo", help="train a small language model through all five core operations")
    demo.add_argument("--text", type=pathlib.Path, metavar="FILE", help="default: Python's own docstrings")
    demo.add_argument("--steps", type=_positive, metavar="N", help="default: 1000 on a GPU, 200 on a CPU")
    demo.add_argument("--implementation", choices=["cuda", "xla"], help="default: the kernels if they can run")

    bench = commands.add_parser("bench", help="time oajax beside its peers")
    bench.add_argument("rows", nargs="*", metavar="WORDS", help="run the rows whose name contains any of these")
    bench.add_argument("--list", dest="names_only", action="store_true", help="print the rows' names, and run nothing")
    bench.add_argument(
        "--json", dest="json_path", type=pathlib.Path, metavar="FILE", help="also write the results here"
    )
    bench.add_argument("--jobs", type=_positive, default=1, metavar="N", help="compile this many rows at once")

    commands.add_parser("info", help="show versions, the GPU, the cache, and what would run")

    options = vars(parser.parse_args(arguments))
    command = options.pop("command")
    if command == "demo":
        require_demo_extra("the demo")
    importlib.import_module(f"oajax._cli.{command}").run(**options)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a positive whole number, got {text!r}")
    return int(text)
