"""Fine-tune UNITER on retrieval with hard negatives.

horovodrun -np 4 python examples/train_itm_hard_negatives.py --config FILE
"""

import runpy
import sys

if __name__ == "__main__":
    sys.argv[1:1] = ["train", "--task", "itm_hard_negatives"]
    runpy.run_module("hvtrain", run_name="__main__")
