"""The `f` of `linear_token_loss`, as an objective."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from oajax._ops import checks
from oajax._runtime import unstable
from oajax._values import brief
from oajax.reference.layers import on_valid_tokens


def check_function(f: Any) -> None:
    try:
        inspect.signature(f).bind("log_prob", "entropy", "data")
    except TypeError as error:
        raise TypeError(
            f"f must be a function of (log_prob, entropy, data): {brief(f) if not callable(f) else error}"
        ) from None


def check_data(data: Any, labels: Array) -> Any:
    def check(path: Any, leaf: Any) -> Array:
        name = f"data{jax.tree_util.keystr(path)}"
        array = checks.array(name, leaf, "float", "integer", "bool")
        checks.shape(name, array, "...", labels.shape)
        return array

    return jax.tree.map_with_path(check, data)


@dataclasses.dataclass(frozen=True, eq=False)
class TokenFunction:
    """It is traced once, so that the arrays which it closes over can be operands and get gradients."""

    traced: Callable[..., tuple[Array, Any]]  # (closed, log_prob, entropy, data) -> (loss, aux)

    @classmethod
    def trace(cls, f: Any, has_aux: bool, labels: Array, data: Any, dtype: Any) -> tuple["TokenFunction", list[Any]]:
        """And those arrays."""

        @functools.wraps(f)  # JAX's own errors then name the user's function.
        def checked(*arguments: Any) -> tuple[Array, Any]:
            result = f(*arguments)
            if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
                raise TypeError(f"with has_aux, f must return a pair (loss, aux), got {brief(result)}")
            loss, aux = result if has_aux else (result, None)
            is_float = isinstance(loss, float) or jnp.issubdtype(getattr(loss, "dtype", int), jnp.floating)
            if not is_float or jnp.ndim(loss):
                hint = "A pair needs has_aux=True" if isinstance(loss, tuple) else "Pass each token's values in data"
                raise TypeError(f"f must return a float scalar for one token, got {brief(loss)}. {hint}")
            return jnp.asarray(loss).astype(dtype), aux

        def scalar(dtype: Any) -> Any:
            return unstable.array_type(jax.typeof(labels), (), dtype, jax.P())

        of_token = jax.tree.map(lambda x: scalar(x.dtype), data)
        traced, closed = unstable.without_closure(checked, scalar(dtype), scalar(dtype), of_token)
        return cls(traced), closed

    def __call__(self, labels: Array, results: Any, data: Any, closed: Any) -> Array:
        return self.on_each(labels, results, data, closed)[0].sum()

    def on_each(self, labels: Array, results: Any, data: Any, closed: Any) -> tuple[Array, Any]:
        losses, entropies = results
        return on_valid_tokens(lambda *token: self.traced(closed, *token), labels >= 0, -losses, entropies, data)
