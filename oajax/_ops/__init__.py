"""The operations: their checks, `custom_vjp` rules, jnp fallbacks and launch plans."""
