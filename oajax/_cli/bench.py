"""`oajax bench`: times oajax and its peers in turns, in one run."""

import concurrent.futures
import importlib
import json
import os
import pathlib
import traceback
from collections.abc import Iterator
from typing import Any

import jax

import oajax
from oajax._bench import ONLY_BY_NAME, ROWS, ModelRow, survey
from oajax._bench.measure import Measure, prepare_case
from oajax._bench.peers import peer_versions
from oajax._bench.timing import time_in_turns
from oajax._cli.extras import require_demo_extra
from oajax._cli.info import versions
from oajax._models.arrays import normal

FORMAT = 1
_ROWS_PER_JOB = 6  # Few jobs then stand idle while the slowest row of a batch compiles.


def run(rows: list[str], names_only: bool, json_path: pathlib.Path | None, jobs: int) -> None:
    for words in rows:
        if not _named([words]):
            raise SystemExit(f"oajax: no row's name contains {words!r}; see oajax bench --list")
    chosen = _named(rows) if rows else ROWS
    if names_only:
        print(*(row.name for row in chosen), sep="\n")
        return
    if json_path and (
        json_path.is_dir() or not os.access(json_path if json_path.exists() else json_path.parent, os.W_OK)
    ):
        raise SystemExit(f"oajax: cannot write {json_path}")
    status = oajax.status()
    if status.implementation != "cuda":
        raise SystemExit(f"oajax: there is nothing to time, since the kernels cannot run: {status.reason}")

    copy_rate = _copy_rate()
    print(f"{status.device}, copy rate {copy_rate / 1e12:.2f} TB/s. A ratio above 1 means that oajax is faster.")
    results: list[dict[str, Any]] = []
    report = {
        "format": FORMAT,
        "device": status.device,
        "versions": versions() | peer_versions(),
        "copy_rate": copy_rate,
        "results": results,
    }
    failures = []
    for row, prepared in _compiled_ahead(chosen, jobs):
        try:
            passes = prepared.result()()
        except (Exception, SystemExit) as error:  # The other rows may have taken minutes to compile.
            traceback.print_exc()
            failures.append(f"oajax: {row.name} failed: {str(error) or repr(error)}")
            continue
        print(row.name, *(describe(result, copy_rate) for result in passes), sep="\n", flush=True)
        results += [{"row": row.name, **result} for result in passes]
        if json_path:  # after every row, so that an interrupted run keeps what it measured
            json_path.write_text(json.dumps(report, indent=1) + "\n", encoding="utf-8")
    for line in survey.summarize(results):
        print(line)
    if failures:
        raise SystemExit("\n".join(failures))


def _named(names: list[str]) -> list[Any]:
    """A survey has many rows, so only the start of their names chooses them."""
    rows = [row for row in ROWS + ONLY_BY_NAME if any(words in row.name for words in names)]
    return rows + [row for row in survey.ROWS if row.name.startswith(tuple(names))]


def _compiled_ahead(rows: list[Any], jobs: int) -> Iterator[tuple[Any, concurrent.futures.Future[Measure]]]:
    """In batches, because XLA uses the GPU to tune its programs, and must not do so while a row is timed."""
    size = jobs * _ROWS_PER_JOB
    for first in range(0, len(rows), size):
        with concurrent.futures.ThreadPoolExecutor(jobs) as pool:
            batch = [(row, pool.submit(_prepare, row)) for row in rows[first : first + size]]
        yield from batch


def _prepare(row: Any) -> Measure:
    if isinstance(row, ModelRow):
        require_demo_extra(f"the row {row.name!r}")
        return importlib.import_module(f"oajax._bench.{row.module}").prepare(row.sizes)
    return prepare_case(row.build)


def describe(result: dict[str, Any], copy_rate: float) -> str:
    peers = dict(result["seconds"])
    ours = peers.pop("oajax")
    peers |= {f"{who} (recorded on an H100)": time for who, time in result.get("recorded_seconds", {}).items()}
    rate = ""
    if result["flops"]:
        rate = f"{result['flops'] / ours / 1e12:.0f} TFLOP/s"
    elif result["bytes"]:
        rate = f"{result['bytes'] / ours / copy_rate:.0%} of copy"
    ratios = "  ".join(f"{seconds / ours:5.2f}x {name}" for name, seconds in peers.items())
    clock = "  (device time)" * (result["clock"] == "device")
    if "peak_bytes" in result:
        clock += "".join(f"  {who} {size / 2**30:.1f} GiB" for who, size in result["peak_bytes"].items())
    for who, share in result.get("differing_share", {}).items():
        clock += f"  {who}: {share:.1%} of log-probabilities differ from training"
    clock += "".join(f"  {who} refuses it" for who in result.get("refused_by", []))
    return f"  {result['pass']:8}{ours * 1e3:8.3f} ms {rate:>13}  {ratios}{clock}"


def _copy_rate() -> float:
    """Bytes read and written per second by an elementwise pass."""
    x, negate = normal(0, (2**27,)), jax.jit(jax.numpy.negative)
    return 2 * x.nbytes / time_in_turns({"copy": lambda: negate(x)})[0]["copy"]
