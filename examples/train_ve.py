"""Fine-tune UNITER on visual entailment.

horovodrun -np 4 python examples/train_ve.py --config FILE
"""

import runpy
import sys

if __name__ == "__main__":
    sys.argv[1:1] = ["train", "--task", "ve"]
    runpy.run_module("hvtrain", run_name="__main__")
