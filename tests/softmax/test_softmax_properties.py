"""The softmax family, the norms and the head meet the accuracy rule on both sides of each size class."""

import functools

import numpy as np
import pytest
from accuracy import assert_accurate, normal
from softmax_cases import class_edges
from thresholds import TUNING, across, draws, label

import oajax
from oajax import reference
from oajax._ops.head import products
from oajax._ops.softmax import cross_entropy_passes, plans, size_classes

MERGED_AT_ONCE = 8 * 32  # `kInFlight` parts for each lane, in kernels/softmax/merge.cu
LOSS_OPTIONS = {"softcap": 20.0, "z_loss": 0.01, "label_smoothing": 0.25}


def check(name, inputs, **options):
    ours = functools.partial(getattr(oajax, name), implementation="cuda", **options)
    assert_accurate(ours, functools.partial(getattr(reference, name), **options), inputs)


def rows_of(rows, length, dtype):
    """Rows peak at an end, with about half of their weight there, so that one value shows among thousands."""
    x = normal(0, (rows, length), dtype, scale=2)
    x[::2, 0] = x[::-2, -1] = np.log(length) + 2
    return x


def labels_of(rows, classes):
    return np.resize([classes // 2, classes - 1, 0, -100, classes - 2], rows)


def check_rows(name, length, dtype, rows=3):
    x = rows_of(rows, length, dtype)
    if name == "rms_norm":
        check(name, (x, normal(1, (length,))))
    elif name == "layer_norm":
        check(name, (x, normal(1, (length,)), normal(2, (length,))))
    elif name == "softmax_cross_entropy":
        check(name, (x,), labels=labels_of(rows, length), **LOSS_OPTIONS)
    elif name == "masked_softmax":
        check(name, (x,), mask=np.arange(length) % 1000 != 7, scale=0.75)
    else:
        check(name, (x,))


def pairs_of(edges):
    return list(zip(edges[::2], edges[1::2], strict=True))


@pytest.mark.usefixtures("portable_tier")
@pytest.mark.parametrize(
    "draw",
    draws(
        name=["rms_norm", "log_softmax", "masked_softmax", "layer_norm"],
        lengths=pairs_of(class_edges("float16", has_clusters=False)),
    ),
    ids=label,
)
def test_the_classes_of_whole_rows(draw):
    """Each edge gets one of the functions. test_softmax.py has every edge for `softmax`."""
    for length in draw["lengths"]:
        check_rows(draw["name"], length, "float16")


@pytest.mark.usefixtures("hopper_tier")
@pytest.mark.parametrize(
    "draw",
    draws(
        name=["rms_norm", "log_softmax", "layer_norm"],
        length=[
            *across(size_classes._STAGED_BYTES // 2),
            size_classes.PORTABLE_CLUSTER * size_classes._STAGED_BYTES // 4 + 8,
            size_classes._MAX_CLUSTER * size_classes._STAGED_BYTES // 4 + 8,
        ],
    ),
    ids=label,
)
def test_the_classes_of_clusters(draw):
    check_rows(draw["name"], draw["length"], "bfloat16", rows=2)


@pytest.mark.parametrize(
    ("rows", "length"),
    [
        *zip(across(cross_entropy_passes._THREADS), across(size_classes._LONGEST_PACKED), strict=True),
        *zip(across(plans._MERGE_WARPS), across(size_classes._SPLIT_BYTES // 2), strict=True),
        (1, MERGED_AT_ONCE * size_classes._SPLIT_BYTES // 2 + 8),
    ],
)
def test_cross_entropy_in_one_part_or_several(rows, length):
    """Its kernels are the same on every tier."""
    check_rows("softmax_cross_entropy", length, "bfloat16", rows)


@pytest.mark.usefixtures("portable_tier")
@pytest.mark.parametrize(
    "draw",
    draws(
        length=across(size_classes._THREADS),
        inner=across(size_classes._THREADS, size_classes._MAX_THREADS),
        dtype=["bfloat16", "float32"],
    ),
    ids=label,
)
def test_the_classes_of_an_inner_axis(draw):
    def with_lines_as_rows(function, **options):
        return lambda x: function(x.T, 0, **options).T

    ours, theirs = with_lines_as_rows(oajax.softmax, implementation="cuda"), with_lines_as_rows(reference.softmax)
    assert_accurate(ours, theirs, (rows_of(draw["inner"], draw["length"], draw["dtype"]),))


def check_head(tokens, classes, dtype, **options):
    inputs = normal(0, (tokens, 24), dtype), normal(1, (24, classes), dtype, scale=0.5)
    check("linear_cross_entropy", inputs, labels=labels_of(tokens, classes), **LOSS_OPTIONS, **options)


@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.parametrize("classes", across(products._ALIGNMENT))
def test_the_head_with_and_without_padded_classes(classes, reduction):
    """In float32, since 16 bits would round away a small error in each class's share of the smoothing."""
    check_head(131, classes, "float32", reduction=reduction, precision="highest")


@pytest.mark.parametrize(
    "draw", draws(tokens=across(TUNING.head_chunk_tokens[1]), reduction=["none", "sum"]), ids=label
)
def test_the_head_in_one_chunk_or_two(draw):
    check_head(classes=products._ALIGNMENT + 1, dtype="bfloat16", **draw)
