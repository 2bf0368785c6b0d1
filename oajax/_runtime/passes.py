"""What an operation hands to the primitive."""

import abc
from typing import Any, ClassVar, Self

import jax

from oajax._runtime.plan import LaunchPlan
from oajax._runtime.target import Target


class Pass(abc.ABC):
    """One pass of one operation. A subclass is a frozen dataclass of the pass's static options.

    Operands and results are pytrees whose leaves share their leading batch axes. An operand may have
    size 1 on any of those.
    """

    name: ClassVar[str]
    first_stays_in_place: ClassVar[bool] = False
    """Whether the first operand is too large to copy or reshard, as a cache is. The others then follow its sharding."""

    @abc.abstractmethod
    def fallback(self, *operands: Any, **kwargs: Any) -> Any:
        """The results for one batch element, in jnp.

        This runs where the kernel cannot, and is what a derivative without kernels of its own sees.
        """

    @abc.abstractmethod
    def plan(self, plan: LaunchPlan, results: Any, *operands: Any, **kwargs: Any) -> None:
        """Adds the steps that fill `results`. Every leaf is a `Buffer`, or None for an empty array."""

    def result_types(self, *operands: Any, **kwargs: Any) -> Any:
        """Those of the fallback. Spell them out if that is slow to trace."""
        return jax.eval_shape(self.fallback, *operands)

    def extents(self, *operands: Any, **kwargs: Any) -> tuple[int, ...]:
        """The sizes that the kernels work along, given the operands' core shapes. By default they are the first's.

        If one is 0, the results are empty or constant, and the fallback gives them.
        """
        return operands[0].shape

    def obstacle(self, *operands: Any, **kwargs: Any) -> str | None:
        """The size limit that these operands pass, if any."""
        return None

    def split_axes(self, *operands: Any, **kwargs: Any) -> list[int | tuple[str, ...]]:
        """The core axes, such as heads, along which devices may share the work, given the operands' core shapes.

        Each is a place that it has in every array, or the letters that it has in their declarations (declarations.py).
        An operand without it, or of size 1 there, is shared, and such a result is summed. A plan takes these sizes
        from `dims`.
        """
        return []


class Composite(Pass):
    """A pass made of other passes and of jnp, in a way that depends on what only lowering knows.

    It sees its operands with the types that its caller gave them, and so it leaves any sharding to its parts.
    """

    @abc.abstractmethod
    def expand(self, target: Target, devices: int, *operands: Any, **kwargs: Any) -> Any:
        """The results for one batch element, in a program that is not yet divided among `devices`."""

    @abc.abstractmethod
    def for_only(self, used: Any) -> Self:
        """`used` has a bool in the place of each result. The others may then be anything."""

    def plan(self, *_: Any) -> None:
        raise AssertionError("only its parts are planned")
