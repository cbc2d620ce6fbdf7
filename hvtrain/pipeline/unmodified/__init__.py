"""A model that is not a sequence of layers. Its own `forward` runs, and nothing is traced.

There are two ways to split such a call:

- `one_rank.py`: with all stages on one rank, `forward` runs once, and each operand is brought to
  the stage that is current. Nearly anything works, but a forward pass cannot wait between stages.
- `replay.py`: every stage calls `forward` from the top. Up to its own first module it computes
  nothing, and takes each torch call's result from a log that the earlier stages wrote for this
  micro-batch. At the next stage's first module it leaves, and sends the log on with every tensor
  that Python still refers to. So masks, skips and auxiliary losses need no code of their own.
  The log (`log.py`) answers only a call with the same operands (`calls.py`), in whatever order the
  calls come (`reordering.py`).

Both use `blocks.py`, which finds the modules that can run without being followed.
"""
