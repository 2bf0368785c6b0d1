"""The record that an operation hands to the primitive."""

import abc
from typing import Any, ClassVar

from oajax._runtime.plan import LaunchPlan


class Kernel(abc.ABC):
    """One pass of one operation. A subclass is a frozen dataclass of the pass's static options.

    Operands and results are pytrees whose leaves share their leading batch axes. An operand may have
    size 1 on any of those.
    """

    name: ClassVar[str]

    @abc.abstractmethod
    def twin(self, *operands: Any, **kwargs: Any) -> Any:
        """The results for one batch element, in jnp.

        This gives the results' shapes, runs where the kernel cannot, and is what higher derivatives see.
        """

    @abc.abstractmethod
    def plan(self, plan: LaunchPlan, results: Any, *operands: Any, **kwargs: Any) -> None:
        """Adds the steps that fill `results`. Every leaf is a `Buffer`."""

    def obstacle(self, *operands: Any, **kwargs: Any) -> str | None:
        """The size limit that these operands pass, if any."""
        return None

    def split_axes(self, *operands: Any, **kwargs: Any) -> list[tuple[Any, Any]]:
        """The core axes, such as heads, along which devices may share the work. `operands` have their core shapes.

        Each is a pair of pytree prefixes, which give its place in the operands and in the results, or None. An operand
        without it, or of size 1 there, is shared, and such a result is summed. A plan takes these sizes from `dims`.
        """
        return []
