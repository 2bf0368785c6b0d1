"""Integer arithmetic for choosing tiles."""

from oajax._runtime import ceil_div


def next_power_of_two(x: int) -> int:
    return 1 << max(x - 1, 0).bit_length()


def round_up(x: int, multiple: int) -> int:
    return ceil_div(x, multiple) * multiple


def vector_width(size: int, itemsize: int) -> int:
    """The most values, up to 16 bytes, that divide `size` and so keep every row aligned."""
    return min(size & -size, 16 // itemsize)
