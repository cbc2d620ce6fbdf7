"""Fine-tune UNITER on referring expressions.

horovodrun -np 4 python examples/train_re.py --config FILE
"""

import sys

from hvtrain.cli.main import main

if __name__ == "__main__":
    sys.argv[1:1] = ["train", "--task", "re"]
    main()
