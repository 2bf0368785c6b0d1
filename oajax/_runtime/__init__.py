"""Turns a pass into a JAX call: the primitive, launch plans, the compiler and the launcher."""

from oajax._runtime.architecture import CLUSTERED, HOPPER, PORTABLE
from oajax._runtime.differentiable import differentiable
from oajax._runtime.explicit import align
from oajax._runtime.expression import ceil_div
from oajax._runtime.linear_map import push_through
from oajax._runtime.passes import Composite, Pass
from oajax._runtime.plan import Buffer, LaunchPlan
from oajax._runtime.primitive import call, call_fallback
from oajax._runtime.target import Implementation, Target, current_target, is_batch_invariant
