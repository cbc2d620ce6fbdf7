"""Fine-tune UNITER on retrieval with hard negatives.

horovodrun -np 4 python examples/train_itm_hard_negatives.py --config FILE
"""

import sys

from hvtrain.cli.main import main

if __name__ == "__main__":
    sys.argv[1:1] = ["train", "--task", "itm_hard_negatives"]
    main()
