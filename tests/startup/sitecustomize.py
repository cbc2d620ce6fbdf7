"""Run by every Python that a test launches, since tests/launch.py puts this folder on its path.

Looking for garbage among PyTorch's modules, while they load and again at exit, takes a third of a
short job's time.
"""

import atexit
import gc

gc.set_threshold(50_000)  # new objects between two collections; the default is 700
atexit.register(gc.freeze)
