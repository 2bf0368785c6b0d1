"""What decides which pairs are visible, and what `mask_fn` and `score_fn` become in a kernel."""
