"""From a task's name to its class."""

from typing import Any

from hvtrain.uniter.config.options import Options
from hvtrain.uniter.data.corpus import Shard
from hvtrain.uniter.tasks.base import Task
from hvtrain.uniter.tasks.hard_negatives import HardNegatives
from hvtrain.uniter.tasks.nlvr2 import Nlvr2
from hvtrain.uniter.tasks.pretrain import Pretraining
from hvtrain.uniter.tasks.pretrain_vcr import VcrPretraining
from hvtrain.uniter.tasks.referring import ReferringExpressions
from hvtrain.uniter.tasks.retrieval import Retrieval
from hvtrain.uniter.tasks.vcr import Vcr
from hvtrain.uniter.tasks.ve import VisualEntailment
from hvtrain.uniter.tasks.vqa import Vqa

_TASKS: dict[str, type[Task[Any]]] = {
    "vqa": Vqa,
    "ve": VisualEntailment,
    "nlvr2": Nlvr2,
    "itm": Retrieval,
    "itm_hard_negatives": HardNegatives,
    "re": ReferringExpressions,
    "vcr": Vcr,
    "pretrain": Pretraining,
    "pretrain_vcr": VcrPretraining,
}


def make_task(options: Options, shard: Shard) -> Task[Any]:
    return _TASKS[options.task](options, shard)
