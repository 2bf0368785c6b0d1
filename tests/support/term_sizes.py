"""How large each gradient would be if nothing in it cancelled: the root of the sum of its terms' squares."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core


def term_sizes(function, inputs, cotangent):
    """The backward pass is linear. With every factor squared and every minus made a plus, it sums those squares."""
    pull = jax.vjp(function, *inputs)[1]
    program = _without_signs(jax.make_jaxpr(lambda pull, cotangent: pull(cotangent))(pull, cotangent))
    return [jnp.sqrt(x) for x in core.jaxpr_as_fun(program)(*map(_squared, jax.tree.leaves((pull, cotangent))))]


def _squared(x):
    return x * x if jnp.issubdtype(jnp.result_type(x), np.floating) else x


def _without_signs(program):
    if isinstance(program, core.ClosedJaxpr):
        return core.ClosedJaxpr(_without_signs_in(program.jaxpr), list(map(_squared, program.consts)))
    return _without_signs_in(program) if isinstance(program, core.Jaxpr) else program


def _without_signs_in(program):
    def convert(equation):
        is_float = any(jnp.issubdtype(x.aval.dtype, np.floating) for x in equation.outvars)
        unsigned = {jax.lax.sub_p: jax.lax.add_p, jax.lax.neg_p: jax.lax.abs_p} if is_float else {}
        return equation.replace(
            primitive=unsigned.get(equation.primitive, equation.primitive),
            invars=[
                core.Literal(_squared(x.val), x.aval) if isinstance(x, core.Literal) else x for x in equation.invars
            ],
            params={name: _without_signs(value) for name, value in equation.params.items()},
        )

    return program.replace(eqns=list(map(convert, program.eqns)))
