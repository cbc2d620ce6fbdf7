"""Continue UNITER's pre-training on VCR.

horovodrun -np 4 python examples/pretrain_vcr.py --config FILE
"""

import runpy
import sys

if __name__ == "__main__":
    sys.argv[1:1] = ["train", "--task", "pretrain_vcr"]
    runpy.run_module("hvtrain", run_name="__main__")
