"""A mixture of experts, from logits to output."""
