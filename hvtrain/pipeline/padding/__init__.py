"""Micro-batches that hold no padding, or little.

`axes.py` finds the padding in a batch, and `plans.py` has the ways to leave it out. Each is right
for some models only, so none is used until `proof/padding.py` has shown that it changes nothing.
"""
