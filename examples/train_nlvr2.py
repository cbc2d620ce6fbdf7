"""Fine-tune UNITER on NLVR2.

horovodrun -np 4 python examples/train_nlvr2.py --config FILE
"""

import runpy
import sys

if __name__ == "__main__":
    sys.argv[1:1] = ["train", "--task", "nlvr2"]
    runpy.run_module("hvtrain", run_name="__main__")
