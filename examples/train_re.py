"""Fine-tune UNITER on referring expressions.

horovodrun -np 4 python examples/train_re.py --config FILE
"""

import runpy
import sys

if __name__ == "__main__":
    sys.argv[1:1] = ["train", "--task", "re"]
    runpy.run_module("hvtrain", run_name="__main__")
