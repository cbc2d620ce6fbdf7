"""The plan of a fine-tune, from the model's config.json alone. Each file uses those below it.

command.py, wording.py    what is printed
remedies.py               what would make it fit
search.py                 the quickest layout that fits
layouts.py                one layout, split and cut as training would do it
memory.py, allocator.py   what one GPU allocates in a step, and what PyTorch reserves for that
rehearsal.py              what each block allocates and computes for one micro-batch
hollow.py                 tensors without memory, for a rehearsal
cards_kernels.py          where a rehearsal must differ from a run on a CPU
"""
