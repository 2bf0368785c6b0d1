"""The packages that only some commands need."""

import importlib.util


def require_demo_extra(who: str) -> None:
    if not all(map(importlib.util.find_spec, ("flax", "optax", "tqdm"))):
        raise SystemExit(f'oajax: {who} needs the demo extra: pip install flax optax tqdm "jax<0.12.2"')
