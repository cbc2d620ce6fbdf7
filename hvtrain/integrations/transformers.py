"""`watch` as a callback of transformers' `Trainer`."""

from collections.abc import Callable
from contextlib import ExitStack
from os import PathLike
from typing import Any

from transformers import TrainerCallback

from hvtrain.devices.patching import intercepted
from hvtrain.errors import InputError
from hvtrain.watching.loop import watch

# The Trainer tells no callback of an exception, so the next run must end a block that one left.
_block = ExitStack()


class WatchCallback(TrainerCallback):
    """Raises `TrainingFault` from `train` where a fault is born. It changes no result.

    Args:
        output_dir: For fault reports; by default that of the `TrainingArguments`.
        timeout, compare_replicas, check_streams: As for `hvtrain.watch`.
    """

    def __init__(
        self,
        output_dir: str | PathLike[str] | None = None,
        timeout: float = 600,
        *,
        compare_replicas: bool = True,
        check_streams: bool | None = None,
    ) -> None:
        self._output_dir = output_dir
        self._options: dict[str, Any] = {
            "timeout": timeout,
            "compare_replicas": compare_replicas,
            "check_streams": check_streams,
        }

    def on_train_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        _abandon(GeneratorExit())
        if args.n_gpu > 1:
            raise InputError(
                "With several GPUs in one process the Trainer uses DataParallel, whose threads "
                "watch cannot follow. Start it with torchrun, or set CUDA_VISIBLE_DEVICES to one."
            )
        folder, optimizer = self._output_dir or args.output_dir, objects["optimizer"]
        _block.enter_context(watch(objects["model"], optimizer, folder, **self._options))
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
