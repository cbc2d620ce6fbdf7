"""Fine-tune UNITER on NLVR2.

horovodrun -np 4 python examples/train_nlvr2.py --config FILE
"""

import sys

from hvtrain.cli.main import main

if __name__ == "__main__":
    sys.argv[1:1] = ["train", "--task", "nlvr2"]
    main()
