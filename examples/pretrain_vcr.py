"""Continue UNITER's pre-training on VCR.

horovodrun -np 4 python examples/pretrain_vcr.py --config FILE
"""

import sys

from hvtrain.cli.main import main

if __name__ == "__main__":
    sys.argv[1:1] = ["train", "--task", "pretrain_vcr"]
    main()
