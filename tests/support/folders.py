"""Where the tests find their files."""

import pathlib

SUPPORT = pathlib.Path(__file__).parent
DATA = SUPPORT.parent / "data"
ROOT = SUPPORT.parents[1]
