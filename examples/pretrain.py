"""Pre-train UNITER on captioned images.

horovodrun -np 4 python examples/pretrain.py --config FILE
"""

import runpy
import sys

if __name__ == "__main__":
    sys.argv[1:1] = ["train", "--task", "pretrain"]
    runpy.run_module("hvtrain", run_name="__main__")
