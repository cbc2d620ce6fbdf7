"""Fine-tune UNITER on image-text retrieval.

horovodrun -np 4 python examples/train_itm.py --config FILE
"""

import runpy
import sys

if __name__ == "__main__":
    sys.argv[1:1] = ["train", "--task", "itm"]
    runpy.run_module("hvtrain", run_name="__main__")
