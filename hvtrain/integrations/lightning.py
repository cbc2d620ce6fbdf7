"""`watch` as a callback of Lightning's `Trainer`."""

from contextlib import ExitStack
from functools import cached_property
from typing import Any

from lightning.pytorch import Callback

from hvtrain.integrations.callback import Watching


class WatchCallback(Watching, Callback):
    """Its arguments are those of `hvtrain.watch`, from `output_dir` on."""

    @cached_property
    def _blocks(self) -> ExitStack:
        return ExitStack()

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        for optimizer in trainer.optimizers:
            block = self._watching(trainer.strategy.model, optimizer, trainer.default_root_dir)
            self._blocks.enter_context(block)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._blocks.close()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._blocks.__exit__(type(exception), exception, exception.__traceback__)
