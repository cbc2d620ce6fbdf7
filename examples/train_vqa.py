"""Fine-tune UNITER on visual question answering.

horovodrun -np 4 python examples/train_vqa.py --config FILE
"""

import sys

from hvtrain.cli.main import main

if __name__ == "__main__":
    sys.argv[1:1] = ["train", "--task", "vqa"]
    main()
