"""Fine-tune UNITER on image-text retrieval.

horovodrun -np 4 python examples/train_itm.py --config FILE
"""

import sys

from hvtrain.cli.main import main

if __name__ == "__main__":
    sys.argv[1:1] = ["train", "--task", "itm"]
    main()
