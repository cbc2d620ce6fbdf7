"""Cross-entropy over a formula's logits, with only a part of the vocabulary in memory at once.

Parts of the vocabulary, and not of the rows, so that each weight is read once in each pass and its
gradient is written once. The backward pass computes large logits again, so it has the loss scale.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from hvtrain.internals import will_compute_gradient
from hvtrain.pipeline.logits.formula import Formula, Tail, aliases_of, gradients_of
from hvtrain.pipeline.logits.tables import can_add_in_place, no_gradient
from hvtrain.tensor_parallel.vocabulary import Vocabulary
from hvtrain.weights.levels import widen

SMALL_LOGITS = 2**24  # elements
_FEWEST_PARTS = 16
PART_ELEMENTS = {"cpu": 2**19, "cuda": 2**26}  # a CPU is quickest with what fits in its cache
_COLUMN_MULTIPLE = 128


def cross_entropy(
    formula: Formula,
    vocabulary: Vocabulary,
    target: Tensor,
    rows: int,
    *,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
) -> Tensor:
    """It computes the logits of `rows` rows, which must be all that have a label or more."""
    is_ignored = target == ignore_index
    words = vocabulary.size
    # Not `nonzero`, for whose size the host would have to wait.
    chosen = is_ignored.to(torch.uint8).argsort(stable=True)[:rows]
    formula = formula.with_rows(lambda hidden: hidden.index_select(0, chosen))
    labels = target.index_select(0, chosen).clamp(0, words - 1)
    found = _Likelihood.apply(formula.tail, vocabulary, labels, label_smoothing, *formula.tensors)
    likelihoods = found.new_full(target.shape, torch.nan).index_copy(0, chosen, found)
    # PyTorch's own function does the rest, as if over one class. So it still refuses a label that
    # is out of range, and its graph still shows what the loss is the mean of.
    is_word = (target >= 0) & (target < words)
    classes = torch.where(is_ignored, -100, target.masked_fill(is_word, 0))
    return nn.functional.nll_loss(likelihoods[:, None], classes, reduction=reduction)


def _plain_likelihood(
    formula: Formula, vocabulary: Vocabulary, labels: Tensor, smoothing: float
) -> Tensor:
    logits = widen(vocabulary.joined(formula.compute()))
    return -nn.functional.cross_entropy(logits, labels, reduction="none", label_smoothing=smoothing)


class _Likelihood(torch.autograd.Function):
    """The logarithm of the probability of each row's label."""

    @staticmethod
    def forward(
        ctx: Any,
        tail: Tail,
        vocabulary: Vocabulary,
        labels: Tensor,
        smoothing: float,
        *tensors: Any,
    ) -> Tensor:
        formula = Formula.of(tensors, tail)
        sums = []  # of each part's exponentials, as logarithms
        wanted: Any = 0.0  # the label's logit, mixed with the mean logit by the smoothing
        keeps = _is_worth_keeping(formula)
        kept = []
        for columns in _parts_of(formula):
            products = [product.compute(columns) for product in formula.products]
            if keeps:
                kept += products
            logits = widen(tail(products, columns))
            sums.append(logits.logsumexp(1))
            places, is_here = _places(labels, columns, vocabulary)
            own = logits.gather(1, places).where(is_here, 0)[:, 0]
            wanted = wanted + (1 - smoothing) * own
            if smoothing:
                wanted = wanted + smoothing / vocabulary.size * logits.sum(1)
        normaliser, wanted = vocabulary.totals(torch.stack(sums).logsumexp(0), wanted)
        ctx.save_for_backward(labels, normaliser, *kept, *tensors)
        ctx.kept = len(kept)
        ctx.may_run_twice = keeps  # see `split_backward.py`
        ctx.tail = tail
        ctx.vocabulary = vocabulary
        ctx.smoothing = smoothing
        ctx.leaves = [product[1:] for product in formula.products]  # a saved one may be a copy
        return wanted - normaliser

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        labels, normaliser, *saved = ctx.saved_tensors
        vocabulary = ctx.vocabulary
        kept = iter(saved[: ctx.kept])
        tensors = saved[ctx.kept :]
        if torch.is_grad_enabled():  # the gradient itself is to be differentiated
            tensors = aliases_of(tensors)
            whole = _plain_likelihood(
                Formula.of(tensors, ctx.tail), vocabulary, labels, ctx.smoothing
            )
            return None, None, None, None, *gradients_of(whole, tensors, gradient)

        formula = Formula.of(tensors, ctx.tail)
        pairs = zip(formula.products, ctx.leaves, strict=True)
        totals = [_Gradients(product.hidden, *leaves) for product, leaves in pairs]
        gradient = gradient[:, None]
        for columns in _parts_of(formula):
            if ctx.kept:
                products = [next(kept).detach().requires_grad_() for _ in formula.products]
            else:
                products = [own.compute(columns).requires_grad_() for own in formula.products]
            with torch.enable_grad():
                logits = widen(formula.tail(products, columns))
            slope = (logits - normaliser[:, None]).exp_().mul_(-gradient)
            places, is_here = _places(labels, columns, vocabulary)
            slope.scatter_add_(1, places, (1 - ctx.smoothing) * gradient.where(is_here, 0))
            if ctx.smoothing:
                slope += ctx.smoothing / vocabulary.size * gradient
            for total, own in zip(
                totals, torch.autograd.grad(logits, products, slope), strict=True
            ):
                total.add(own, columns)
        return None, None, None, None, *(found for total in totals for found in total.result())


class _Gradients:
    """Those of one product's hidden state, weight and bias, as far as this pass wants them."""

    def __init__(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        self._hidden = hidden
        self._weight = weight
        self._of_hidden = self._of_weight = self._of_bias = None
        if _is_wanted(hidden):
            self._of_hidden = widen(torch.zeros_like(hidden))
        if bias is not None and _is_wanted(bias):
            self._of_bias = torch.zeros_like(bias)
        # A second tensor of the head's size could be as large as the logits.
        self._is_in_place = can_add_in_place(weight)
        if self._is_in_place:
            self._of_weight = weight.grad
        elif _is_wanted(weight):
            self._of_weight = torch.zeros_like(weight)

    def add(self, slope: Tensor, columns: slice) -> None:
        if self._of_hidden is not None:
            self._of_hidden += slope @ self._weight[columns].to(slope.dtype)
        if self._of_bias is not None:
            self._of_bias[columns] = slope.sum(0)
        if self._of_weight is None:
            return
        if self._of_weight.dtype == slope.dtype:
            self._of_weight[columns].addmm_(slope.T, self._hidden)
        else:
            self._of_weight[columns].add_(slope.T @ self._hidden)

    def result(self) -> tuple[Tensor | None, ...]:
        of_weight = self._of_weight
        if self._is_in_place:
            of_weight = no_gradient(self._weight)
        return self._of_hidden, of_weight, self._of_bias


def _is_wanted(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad and will_compute_gradient(tensor)


def _is_worth_keeping(formula: Formula) -> bool:
    """Small logits, which are also small beside the head itself, need not be computed twice."""
    rows, words = formula.shape
    size = rows * words * len(formula.products)
    return size <= min(SMALL_LOGITS, formula.products[0].weight.numel() // 2)


def _parts_of(formula: Formula) -> Iterator[slice]:
    rows, words = formula.shape
    most = PART_ELEMENTS[formula.products[0].hidden.device.type] // rows
    size = _COLUMN_MULTIPLE * max(1, min(most, words // _FEWEST_PARTS) // _COLUMN_MULTIPLE)
    for start in range(0, words, size):
        yield slice(start, min(start + size, words))


def _places(labels: Tensor, columns: slice, vocabulary: Vocabulary) -> tuple[Tensor, Tensor]:
    """Each label's column within the part, and whether it lies there at all."""
    offsets = labels[:, None] - (vocabulary.own.start + columns.start)
    places = offsets.clamp(0, columns.stop - columns.start - 1)
    return places, places == offsets
