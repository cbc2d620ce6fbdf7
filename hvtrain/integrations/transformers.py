"""`watch` as a callback of transformers' `Trainer`."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from transformers import TrainerCallback

from hvtrain.devices.patching import intercepted
from hvtrain.errors import InputError
from hvtrain.integrations.callback import Watching
from hvtrain.runs import UNPUBLISHED

# The Trainer tells no callback of an exception, so the next run must end a block that one left.
_block = ExitStack()


class WatchCallback(Watching, TrainerCallback):
    """Its arguments are those of `hvtrain.watch`, from `output_dir` on."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        _abandon(GeneratorExit())
        if args.n_gpu > 1:
            raise InputError(
                "With several GPUs in one process the Trainer uses DataParallel, whose threads "
                "watch cannot follow. Start it with torchrun, or set CUDA_VISIBLE_DEVICES to one."
            )
        optimizer = objects["optimizer"]
        folder = f"{args.output_dir}/{UNPUBLISHED}"
        _block.enter_context(self._watching(objects["model"], optimizer, folder))
        _block.enter_context(intercepted(optimizer, "step", _step))

    def on_train_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        _block.close()


def _step(step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """This is where a fault is raised."""
    try:
        return step(*args, **kwargs)
    except BaseException as error:
        _abandon(error)
        raise


def _abandon(error: BaseException) -> None:
    _block.__exit__(type(error), error, error.__traceback__)
