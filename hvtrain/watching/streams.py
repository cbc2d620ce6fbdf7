"""Decide in which steps the user's CUDA streams run under the race checker, which is slow."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from hvtrain.devices.cuda_checker import CudaRaceChecker
from hvtrain.devices.patching import intercepted

STEPS_CHECKED = 3  # a missing wait is missing in every step, whether or not it strikes


class StreamChecks:
    """`always` is None to check only a few steps, once the loop is seen to switch streams."""

    def __init__(self, always: bool | None) -> None:
        self._always = always
        self._switched = False
        self._steps_left = STEPS_CHECKED
        self._checker: ExitStack | None = None

    @property
    def checking(self) -> bool:
        return self._checker is not None

    @contextmanager
    def attached(self) -> Iterator[None]:
        with intercepted(torch.cuda, "set_stream", self._switch):
            if self._always:
                self._start()
            try:
                yield
            finally:
                self._stop()

    def between_steps(self) -> None:
        if self._always is not None or not self._switched:
            return
        if not self._steps_left:
            self._stop()
            return
        self._steps_left -= 1
        if self._checker is None:
            self._start()

    def _switch(self, set_stream: Callable[[Any], None], stream: Any) -> None:
        self._switched = True
        set_stream(stream)

    def _start(self) -> None:
        self._checker = ExitStack()
        self._checker.enter_context(CudaRaceChecker().running())

    def _stop(self) -> None:
        if self._checker is not None:
            self._checker.close()
            self._checker = None
