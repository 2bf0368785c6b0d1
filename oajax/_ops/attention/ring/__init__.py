"""Attention over a sequence that is sharded along a mesh axis. Keys and values go round the ring of devices."""
