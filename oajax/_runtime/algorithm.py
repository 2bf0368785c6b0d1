"""Chooses among the ways to run one pass."""

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self, TypeVar

from oajax._runtime.architecture import PORTABLE, Tier
from oajax._runtime.plan import LaunchPlan


class Algorithm(abc.ABC):
    """A subclass is a frozen dataclass, whose fields are its config for one problem. Its `emit` adds the launches."""

    tier: ClassVar[Tier] = PORTABLE

    @classmethod
    def unsupported(cls, problem: Any) -> str | None:
        """What it cannot serve in this problem. Whether it would be slow is not asked here."""
        return None

    @classmethod
    @abc.abstractmethod
    def configure(cls, problem: Any) -> Self:
        """It adds nothing to the plan."""


Rule = Callable[[Any], str | None]
"""Gives a reason if a later algorithm is faster on this problem."""

_Algorithm = TypeVar("_Algorithm", bound=Algorithm)
Preferences = Mapping[type[_Algorithm], Sequence[Rule]]


def choose(plan: LaunchPlan, problem: Any, preferences: Preferences[_Algorithm]) -> _Algorithm:
    """The first that the architecture has, that supports the problem, and that none of its rules speaks against."""
    for algorithm, rules in preferences.items():
        reasons = (objection(problem) for objection in (algorithm.unsupported, *rules))
        if plan.try_tier(algorithm.tier, next(filter(None, reasons), None)):
            return algorithm.configure(problem)
    raise AssertionError("the last preference serves every problem")
