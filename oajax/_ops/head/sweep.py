"""The head's one pass: a loop over chunks of tokens.

After a chunk's first product, each token's loss is known. XLA then differentiates the objective there, one pass turns
the logits into their gradient in place, and two more products give the gradients of x and of the weight. A product
whose result nobody uses is left out.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import AxisType

from oajax._ops.head import float16
from oajax._ops.head.chunks import Chunks, Strided, ValidFirst
from oajax._ops.head.problem import Head, Inputs, without_ignored
from oajax._ops.head.products import NAME, KernelProducts, XlaProducts
from oajax._ops.head.sharded import ShardedProducts
from oajax._runtime import Composite, Target
from oajax._runtime.explicit import devices_along
from oajax._runtime.shards import shard_count
from oajax.reference._arrays import accumulator

Products = XlaProducts | ShardedProducts
Objective = Callable[[Array, Any, Any, Any], Array]
"""From `(labels, (losses, entropies), data, closed)` of any tokens, a sum with a term for each valid one."""


class Swept(NamedTuple):
    """In at least float32. The gradients are the objective's."""

    loss: Annotated[Any, ""]
    entropy: Annotated[Any, ""]
    dx: Annotated[Any, "D"] = None
    dweight: Annotated[Any, "rows, columns"] = None
    dtemperature: Annotated[Any, ""] = None


@dataclasses.dataclass(frozen=True)
class Sweep(Composite):
    name = NAME
    head: Head
    objective: Objective | None = dataclasses.field(repr=False)  # None for no gradients
    makes_dx: bool = True
    makes_dweight: bool = True

    def fallback(self, inputs: Inputs) -> Swept:
        """What its derivatives see. Those of the loop would save all logits, and in float16 have no loss scale."""
        wide = accumulator(self.head.dtype)

        def losses(x: Array, weight: Array, temperature: Array | None) -> Any:
            return self.head.in_jnp(x, weight, inputs.labels, temperature)

        results, pull = jax.vjp(losses, inputs.x.astype(wide), inputs.weight.astype(wide), inputs.temperature)
        if self.objective is None:
            return Swept(*results)
        return Swept(*results, *pull(self._cotangents(inputs.labels, results, inputs.data, inputs.closed)))

    def result_types(self, inputs: Inputs) -> Swept:
        wide = accumulator(self.head.dtype)
        loss = jax.ShapeDtypeStruct(inputs.labels.shape, accumulator(self.head.logit_dtype))
        factors = (jax.ShapeDtypeStruct(x.shape, wide) for x in (inputs.x, inputs.weight))
        gradients = (*factors, inputs.temperature) if self.objective else ()
        return Swept(loss, loss if self.head.options.return_entropy else None, *gradients)

    def extents(self, inputs: Inputs) -> tuple[int, ...]:
        return *inputs.x.shape, *inputs.weight.shape

    def split_axes(self, _inputs: Inputs) -> list[Any]:
        return [("rows" if self.head.is_transposed else "columns",)]

    def for_only(self, used: Swept) -> "Sweep":
        return dataclasses.replace(self, makes_dx=bool(used.dx), makes_dweight=bool(used.dweight))

    def expand(self, target: Target, devices: int, inputs: Inputs) -> Swept:
        x, weight, labels, temperature, data, closed = inputs
        # Along an Explicit axis that is left, every device has all these tokens.
        sharing, most = devices // devices_along(jax.typeof(x), AxisType.Explicit), self.head.chunk_tokens(weight)
        chunks: Chunks
        if sharing == 1 and most is not None and isinstance(labels.size, int):
            chunks, objection = ValidFirst(labels, most), KernelProducts.unsupported(self.head, target, weight)
        else:
            chunks, objection = Strided.of(labels.shape, most, sharing), "XLA multiplies on an Auto mesh"
            x = without_ignored(x, labels)  # Only `ValidFirst` leaves them out itself.

        def products_of(head: Head, weight: Array) -> XlaProducts:
            return (XlaProducts if objection else KernelProducts)(head, target, weight, objection)

        is_sharded = shard_count(weight, self.head.class_axis) > 1
        products = ShardedProducts(products_of, self.head, inputs) if is_sharded else products_of(self.head, weight)
        step = functools.partial(self._step, products, closed)
        # A loop whose length is known only on the device makes the host wait in each step.
        steps = chunks.count if products.skips_ignored else chunks.needed
        dweight, swept = chunks.scan_and_sum(step, steps, labels, x, temperature, data)
        if self.objective is None:
            return swept
        wide = accumulator(self.head.dtype)
        return swept._replace(
            dx=swept.dx if self.makes_dx else jnp.zeros_like(x, wide),
            dweight=products.without_padding(dweight) if self.makes_dweight else jnp.zeros_like(weight, wide),
        )

    def _step(
        self, products: Products, closed: Any, dweight: Any, labels: Array, x: Array, temperature: Any, data: Any
    ) -> tuple[Any, Swept]:
        logits, measured = products.measure(x, labels, temperature)
        swept = Swept(measured.loss, measured.entropy)
        if self.objective is None:
            return None, swept
        cotangents = self._cotangents(labels, swept[:2], data, closed)
        if temperature is not None:
            swept = swept._replace(dtemperature=measured.dtemperature(*cotangents))
        if not self.makes_dx and not self.makes_dweight:
            return None, swept

        scales = None
        if self.head.has_float16:
            scales = float16.loss_scales(self.head.options, x, measured, temperature, *cotangents)
            cotangents = jax.tree.map(lambda cotangent: cotangent * scales.of_cotangents, cotangents)
            x = (x.astype(jnp.float32) * scales.of_x[..., None]).astype(x.dtype)
        dlogits = products.dlogits(logits, labels, temperature, measured.summary, measured.entropy, *cotangents)
        if self.makes_dx:
            dx = products.dx(dlogits, labels)
            swept = swept._replace(dx=dx if scales is None else dx * scales.of_dx[..., None])
        if self.makes_dweight:
            dweight = products.add_dweight(dweight, x, dlogits, labels, scales and scales.of_dweight)
        return dweight, swept

    def _cotangents(self, labels: Array, results: Any, data: Any, closed: Any) -> Any:
        """Of each token's loss and entropy."""
        assert self.objective is not None
        total, pull = jax.vjp(lambda results: self.objective(labels, results, data, closed), results)  # type: ignore[misc]
        return pull(jnp.ones_like(total))[0]
