"""`watch` as a callback of Lightning's `Trainer`."""

from contextlib import ExitStack
from os import PathLike
from typing import Any

from lightning.pytorch import Callback

from hvtrain.watching.loop import watch


class WatchCallback(Callback):
    """Raises `TrainingFault` from `fit` where a fault is born. It changes no result.

    Args:
        output_dir: For fault reports; by default the trainer's `default_root_dir`.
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
        self._output_dir, self._blocks = output_dir, ExitStack()
        self._options: dict[str, Any] = {
            "timeout": timeout,
            "compare_replicas": compare_replicas,
            "check_streams": check_streams,
        }

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        folder = self._output_dir or trainer.default_root_dir
        for optimizer in trainer.optimizers:
            block = watch(trainer.strategy.model, optimizer, folder, **self._options)
            self._blocks.enter_context(block)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._blocks.close()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._blocks.__exit__(type(exception), exception, exception.__traceback__)
