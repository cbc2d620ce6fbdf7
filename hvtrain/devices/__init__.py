"""Streams, events and copies: a CUDA back end and a simulated one."""
