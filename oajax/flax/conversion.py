"""Converts a whole NNX model to the invariant layers, or refuses it."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from flax import linen, nnx

from oajax._values import as_number
from oajax.flax.attention import attention_fn
from oajax.flax.invariant import Embed, LayerNorm, LoRA, RMSNorm, dot_general

_Module = TypeVar("_Module", bound=nnx.Module)

# Every layer of Flax's that we know. Any other may hold a product or a sum, and is refused.
_WITHOUT_SUMS = (nnx.Module, nnx.Sequential, nnx.List, nnx.Dict, nnx.Dropout, nnx.PReLU)
_LINEAR = (nnx.Linear, nnx.LinearGeneral, nnx.LoRALinear)
_NORMS = (nnx.RMSNorm, nnx.LayerNorm)
_REPLACED = {nnx.RMSNorm: RMSNorm, nnx.LayerNorm: LayerNorm, nnx.LoRA: LoRA, nnx.Embed: Embed}
_CALL_IT = "Keep that layer itself as an attribute, and call it from a method of your module."


def use_invariant_layers(model: _Module) -> _Module:
    """Puts the products and sums of Flax's layers in an NNX model on oajax's kernels, and returns the model.

    It converts `Linear`, `LinearGeneral`, `LoRA`, `LoRALinear`, `RMSNorm`, `LayerNorm`, `Embed.attend` and
    `MultiHeadAttention`, and their subclasses. The parameters stay as they are. It does not look into the code of your
    own modules.

    Raises:
        ValueError: For any other of Flax's layers that holds a product or a sum, such as `Conv`. Also for a layer
            that computes them with a function or a method of its own. The model is then unchanged.
    """
    if isinstance(model, linen.Module):
        raise TypeError("model must be an NNX module. In Linen, pass dot_general and attention_fn to each layer.")
    layers = list(nnx.iter_modules(model))
    if not layers:
        raise TypeError(f"model must be an NNX module, got {type(model).__name__}")
    for path, layer in layers:
        if obstacle := _obstacle(layer) or _hidden_layer(layer):
            name = ".".join(map(str, ("model", *path)))
            raise ValueError(f"{name} is a {type(layer).__name__}, {obstacle}")
    for _, layer in layers:
        _convert(layer)
    return model


def _kind(layer: nnx.Module) -> type:
    """The nearest of Flax's classes that it derives from. One that holds sums comes before a mere container."""
    kinds = [kind for kind in type(layer).__mro__ if kind.__module__.startswith("flax.")]
    return next((kind for kind in kinds if issubclass(kind, nnx.Module) and kind not in _WITHOUT_SUMS), nnx.Module)


def _obstacle(layer: Any) -> str | None:
    kind = _kind(layer)
    if kind in _LINEAR:
        if getattr(layer, "batch_axis", None) or getattr(layer, "dot_general_cls", None):
            return "which has no batch-invariant form with a batch_axis or a dot_general_cls"
        return _own_function(layer, "dot_general", dot_general, defaults=(None, jax.lax.dot_general))
    if kind is nnx.MultiHeadAttention:
        return _own_function(layer, "attention_fn", attention_fn, defaults=(nnx.dot_product_attention,))
    if kind in _NORMS and not _may_serve_norm(layer):
        return "which is batch-invariant only over the last axis, and without an axis_name"
    if kind in _REPLACED:
        method = "attend" if kind is nnx.Embed else "__call__"
        if isinstance(layer, _REPLACED[kind]) or not _overrides(layer, method):
            return None
        return f"whose own {method} may not be batch-invariant. Derive it from oajax.flax.{kind.__name__}."
    if kind is nnx.Module:
        return None
    return ("which" if type(layer) is kind else f"whose base {kind.__name__}") + " has no batch-invariant form"


def _hidden_layer(module: nnx.Module) -> str | None:
    """Flax does not look inside a bound method or a partial, and a method that is bound already is never replaced."""
    for name, attribute in vars(module).items():
        for function in jax.tree.leaves(attribute, is_leaf=lambda x: isinstance(x, nnx.Module)):
            while isinstance(function, functools.partial):
                function = function.func
                if isinstance(function, nnx.Module) and _kind(function) is not nnx.Module:
                    return f"whose {name} hides a {type(function).__name__} in a partial. {_CALL_IT}"
            owner = getattr(function, "__self__", None)
            if isinstance(owner, nnx.Module) and _kind(owner) is not nnx.Module:
                return f"whose {name} is a bound method of {type(owner).__name__}. {_CALL_IT}"
    return None


def _own_function(layer: Any, name: str, ours: Callable[..., Any], defaults: tuple[Any, ...]) -> str | None:
    """A layer that was given our function is taken at its word. To replace another would change what it computes."""
    function = getattr(layer, name)
    if _is_ours(function, ours):
        return None
    own = name if function not in defaults else "__call__" if _overrides(layer, "__call__") else None
    return own and f"whose own {own} may not be batch-invariant. Give it {name}=oajax.flax.{name}."


def _is_ours(function: Any, ours: Callable[..., Any]) -> bool:
    function = inspect.unwrap(function)
    return _is_ours(function.func, ours) if isinstance(function, functools.partial) else function is ours


def _overrides(layer: Any, method: str) -> bool:
    return getattr(type(layer), method) is not getattr(_kind(layer), method)


def _may_serve_norm(norm: nnx.RMSNorm | nnx.LayerNorm) -> bool:
    """Only a call shows whether an axis that counts from the front is the last."""
    sides = map(jax.tree.leaves, (norm.reduction_axes, norm.feature_axes))
    return norm.axis_name is None and all(len(axes) == 1 and axes[0] >= -1 for axes in sides)


def _convert(layer: Any) -> None:
    kind = _kind(layer)
    if kind in _LINEAR and not _is_ours(layer.dot_general, dot_general):
        layer.dot_general = dot_general
    if kind is nnx.MultiHeadAttention and not _is_ours(layer.attention_fn, attention_fn):
        layer.attention_fn = attention_fn
    if kind in _NORMS:
        layer.epsilon = nnx.static(as_number(layer.epsilon))
    if kind in _REPLACED and not isinstance(layer, _REPLACED[kind]):
        own: type = type(layer)
        layer.__class__ = _REPLACED[kind] if own is kind else _on_top_of(own, _REPLACED[kind])


@functools.cache
def _on_top_of(subclass: type, ours: type) -> type:
    """A user's subclass of Flax's layer, with ours between the two."""
    return types.new_class(subclass.__name__, (subclass, ours), {"pytree": jax.tree_util.is_tree_node(subclass)})
