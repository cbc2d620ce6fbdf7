"""Run under a launcher: train and then predict with every task, in one job."""

import sys
from pathlib import Path

from hvtrain.uniter.commands.infer import infer
from hvtrain.uniter.commands.train import train
from hvtrain.uniter.config.flags import parse_flags
from hvtrain.uniter.config.inference import load_inference
from hvtrain.uniter.logs import log_to_terminal
from tests.uniter.small_data import VARIANTS, options_of

data, runs, flags = Path(sys.argv[1]), Path(sys.argv[2]), parse_flags(sys.argv[3:])
log_to_terminal()
for variant in VARIANTS:
    options = options_of(data, variant, output_dir=str(runs / variant), dropout=0, **flags)
    train(options)
    if not variant.startswith("pretrain"):
        request = {"txt_db": options.val_txt_db, "img_db": options.val_img_db, "n_workers": 0}
        request |= {"checkpoint": "best" if options.task == "re" else "3", "save_logits": True}
        infer(load_inference(request | flags | {"output_dir": options.output_dir}))
