"""The operations: their checks, `custom_vjp` rules, jnp twins and launch plans."""
