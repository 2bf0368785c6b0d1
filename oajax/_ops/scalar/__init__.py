"""Turns a user's jnp function of scalars into CUDA.

traced.py      its jaxpr, as a graph of array values
translate.py   the scalar instructions that a kernel runs, and the values that XLA computes for it beforehand
hoisted.py     those values, and their gradients
indexing.py    its rules for indexing and reshaping
derivatives.py their partial derivatives, from JAX's own rules
program.py     those instructions as a value that can be compared, and run in jnp
cuda.py        the same instructions as C++
walks.py       walks over these graphs that need no recursion
"""
