"""Softmax, its logarithm, masked softmax and cross-entropy."""
