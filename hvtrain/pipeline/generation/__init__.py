"""transformers' own `generate`, on a model that is split. There is no decoding loop here.

Every rank of a replica runs all of `generate`'s Python. A torch call on weights is made only by
the rank that holds them, and its result is **resident** there: the other ranks get a placeholder.
So each layer's cache stays on the rank that made it, while every rank knows its length. What
depends on no weight, such as a mask, each rank computes for itself.

- `generate.py`: the call, and what it leaves as it was.
- `residence.py`: where each tensor is, and so which rank makes a call.
- `lockstep.py`: the mode that makes a call, or takes its result from the rank that does.
- `relay.py`: the messages, which also show that all ranks have made the same calls.
- `sampling.py`: the random numbers.
"""
