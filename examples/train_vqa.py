"""Fine-tune UNITER on visual question answering.

horovodrun -np 4 python examples/train_vqa.py --config FILE
"""

import runpy
import sys

if __name__ == "__main__":
    sys.argv[1:1] = ["train", "--task", "vqa"]
    runpy.run_module("hvtrain", run_name="__main__")
