"""Pre-train UNITER on captioned images.

horovodrun -np 4 python examples/pretrain.py --config FILE
"""

import sys

from hvtrain.cli.main import main

if __name__ == "__main__":
    sys.argv[1:1] = ["train", "--task", "pretrain"]
    main()
