"""How much work each part of a model does in a training step. Only the ratios matter."""

from collections.abc import Collection, Iterable, Sequence

from torch import Tensor, nn

from hvtrain.weights.quantised import elements_of

TABLES = (nn.Embedding, nn.EmbeddingBag)


def forward_work(
    weights: Sequence[Collection[Tensor]], operations: Sequence[float], lookups: Collection[int]
) -> list[float]:
    """For each position in a forward pass, which uses these `weights`.

    Where no `operations` were counted, it goes with the weights' size, unless they are looked up.
    """
    sizes = [size_of_matrices(own) for own in weights]
    counted = [(count, size) for count, size in zip(operations, sizes, strict=True) if count * size]
    for_each_weight = 1.0
    if counted:
        for_each_weight = sum(count for count, _ in counted) / sum(size for _, size in counted)
    work = []
    for position, (count, size) in enumerate(zip(operations, sizes, strict=True)):
        if count or position in lookups:
            work.append(count)
        else:
            work.append(size * for_each_weight)
    return work


def with_backward(forward: Sequence[float], weights: Sequence[Collection[Tensor]]) -> list[float]:
    """The gradient of a product's input costs as much as the product, and so does its weight's."""
    work = []
    has_gradient = False  # until the first trained weight, the backward pass has nothing to do
    for own_work, own in zip(forward, weights, strict=True):
        trained = [weight for weight in own if weight.requires_grad]
        has_gradient = has_gradient or bool(trained)
        trained_share = 1.0  # attention has no weight, and both its operands need a gradient
        if size := size_of_matrices(own):
            trained_share = size_of_matrices(trained) / size
        if has_gradient:
            work.append(own_work * (2 + trained_share))
        else:
            work.append(own_work)
    return work


def size_of_matrices(weights: Iterable[Tensor]) -> int:
    return sum(elements_of(weight) for weight in weights if weight.dim() > 1)
