"""Tied weights within one rank: copies of parameters and buffers away from their home stage."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count

import torch
from torch import Tensor

from hvtrain.errors import InputError
from hvtrain.internals import NormWithStatistics, version_of
from hvtrain.pipeline.channels.router import Router
from hvtrain.pipeline.partition.placement import Placement
from hvtrain.trace.observer import Crossing
from hvtrain.weights.slots import buffer_slots


@dataclass
class _Loan:
    copy: Tensor
    home_version: int
    copy_version: int


class TiedWeights:
    def __init__(self, placement: Placement, router: Router) -> None:
        self._placement = placement
        self._router = router
        self._workers = placement.layout.workers
        self._loans: dict[int, dict[Tensor, _Loan]] = {}

    @contextmanager
    def lending(self, training: bool) -> Iterator[None]:
        """One pass, in which a tensor that nothing edits is copied once to each borrower."""
        self._training = training
        self._serials = count()
        self._loans = {stage: {} for stage in self._workers}
        self._shared: set[Tensor] = set()
        self._statistics: set[Tensor] | None = None
        try:
            yield
            self._send_gradients_home()
        finally:
            self._loans = {}

    def borrow(self, tensor: Tensor, stage: int) -> Tensor:
        if tensor not in self._placement.held:
            raise InputError(
                f"Stage {stage} shares a buffer or parameter with another stage, and the model has "
                "replaced it. Update it in place, or keep its module within one stage."
            )
        if self._workers[self._placement.held[tensor].stage] is self._workers[stage]:
            self._shared.add(tensor)  # one stream orders both stages' work, so it needs no copy
            return tensor
        loan = self._loans[stage].get(tensor)
        stale = loan is None or loan.home_version != version_of(tensor)
        if loan is None or (stale and not tensor.requires_grad):
            copy = self._move(tensor, tensor, self._placement.held[tensor].stage, stage, "forward")
            copy.requires_grad_(self._training and tensor.requires_grad)
            loan = _Loan(copy, version_of(tensor), version_of(copy))
            self._loans[stage][tensor] = loan
        return loan.copy

    def lent(self) -> list[Tensor]:
        return [*self._shared, *(tensor for loans in self._loans.values() for tensor in loans)]

    def write_back(self, stage: int) -> None:
        """Carry home whatever the stage has edited in place."""
        for tensor, loan in list(self._loans[stage].items()):
            if version_of(loan.copy) == loan.copy_version and not self._is_statistic(tensor):
                continue
            home = self._placement.held[tensor].stage
            edited = self._move(loan.copy, tensor, stage, home, "forward")
            with self._workers[home].active():
                tensor.data.copy_(edited)  # .data: a pending backward pass may have saved it
            loan.copy_version = version_of(loan.copy)
            if not tensor.requires_grad:
                for loans in self._loans.values():
                    loans.pop(tensor, None)

    def _send_gradients_home(self) -> None:
        """Add each copy's gradient to that of its parameter."""
        for stage, loans in self._loans.items():
            for tensor, loan in loans.items():
                if loan.copy.grad is None:
                    continue
                home = self._placement.held[tensor].stage
                # Each stage's own stream wrote its gradient, so each works on its own side.
                with self._workers[stage].active():
                    dense = loan.copy.grad.to_dense()
                gradient = self._move(dense, tensor, stage, home, "backward")
                with self._workers[home].active():
                    torch.autograd.backward(tensor, gradient)  # so that its hooks run

    def _is_statistic(self, tensor: Tensor) -> bool:
        """Batch norm updates these without changing their version."""
        if isinstance(tensor, torch.nn.Parameter):
            return False
        if self._statistics is None:
            self._statistics = {
                slot.tensor
                for slot in buffer_slots([self._placement.model])
                if isinstance(slot.module, NormWithStatistics) and slot.module.training
            }
        return tensor in self._statistics

    def _move(self, value: Tensor, of: Tensor, source: int, target: int, phase: str) -> Tensor:
        crossing = Crossing(source, target, None, phase, next(self._serials))
        return self._router.move(crossing, value, self._placement.held[of].name)
