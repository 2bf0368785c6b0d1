"""Turns a pass into a JAX call: the primitive, launch plans, the compiler and the launcher."""

from oajax._runtime.architecture import CLUSTERED, HOPPER, PORTABLE
from oajax._runtime.explicit import align, over_tokens
from oajax._runtime.expression import ceil_div
from oajax._runtime.passes import Pass
from oajax._runtime.plan import Buffer, LaunchPlan
from oajax._runtime.primitive import call, call_fallback, differentiable
from oajax._runtime.target import Implementation, Target, current_target, is_batch_invariant
