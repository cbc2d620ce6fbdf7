"""Shows at run time that the split model computes what the whole one does.

The oracle is the model's own `forward`, uncut. The rank of a replica's last stage runs it, and
borrows the weights one module at a time (`whole.py`), while the other ranks lend (`lending.py`).
`questions.py` asks whether the model is cut rightly, whether the batch is, and whether the loss
adds up. `prover.py` decides when to ask, and what follows from a no. `verdicts.py` chooses the
examples and finds the remedy, and `trials.py` makes the runs that are compared.

The questions are plain sequential code on that one rank. The others only serve its requests, for a
weight or for a pass of the pipeline, and then all learn the verdict. In training, a flag in the
status says that a proof is due. Elsewhere, a replica's ranks tell each other before each batch.

Every run is free of dropout (`steady.py`), and whatever it changes is put back (`Saved`).
"""
