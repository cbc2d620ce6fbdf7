"""Fine-tune UNITER on visual entailment.

horovodrun -np 4 python examples/train_ve.py --config FILE
"""

import sys

from hvtrain.cli.main import main

if __name__ == "__main__":
    sys.argv[1:1] = ["train", "--task", "ve"]
    main()
