"""Fine-tune UNITER on visual commonsense reasoning.

horovodrun -np 4 python examples/train_vcr.py --config FILE
"""

import runpy
import sys

if __name__ == "__main__":
    sys.argv[1:1] = ["train", "--task", "vcr"]
    runpy.run_module("hvtrain", run_name="__main__")
