"""A language model's output head: the GEMM with the vocabulary, and its losses."""
