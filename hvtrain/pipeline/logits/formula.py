"""How to compute any rows and columns of some logits."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

ALL = slice(None)
# From some columns of each product, and which columns those are, to the same of the logits.
Tail = Callable[[Sequence[Tensor], slice], Tensor]


class Product(NamedTuple):
    """A linear layer's call. It computes in the type of `hidden`, as autocast has set it."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None

    def compute(self, columns: slice) -> Tensor:
        weight = self.weight
        bias = self.bias
        if columns != ALL:  # a slice's backward pass would fill a whole gradient with zeros
            weight = weight[columns]
            bias = None if bias is None else bias[columns]
        dtype = self.hidden.dtype
        if bias is not None:
            bias = bias.to(dtype)
        with torch.autocast(self.hidden.device.type, enabled=False):
            return nn.functional.linear(self.hidden, weight.to(dtype), bias)


class Formula(NamedTuple):
    """A plain head has one product. LoRA adds a second."""

    products: Sequence[Product]
    tail: Tail

    @classmethod
    def of(cls, tensors: Sequence[Tensor | None], tail: Tail) -> "Formula":
        """The inverse of `tensors`."""
        fields = len(Product._fields)
        starts = range(0, len(tensors), fields)
        return cls([Product._make(tensors[n : n + fields]) for n in starts], tail)

    @property
    def tensors(self) -> list[Tensor | None]:
        """In one list, as an autograd function must be given them."""
        return [tensor for product in self.products for tensor in product]

    @property
    def shape(self) -> tuple[int, ...]:
        hidden, weight, _ = self.products[0]
        return (*hidden.shape[:-1], len(weight))

    def compute(self, columns: slice = ALL) -> Tensor:
        return self.tail([product.compute(columns) for product in self.products], columns)

    def with_rows(self, choose: Callable[[Tensor], Tensor]) -> "Formula":
        """`choose` selects or reshapes the rows of a tensor, and keeps its last dimension."""
        products = [product._replace(hidden=choose(product.hidden)) for product in self.products]
        return Formula(products, self.tail)


def gradients_of(
    result: Tensor, tensors: Sequence[Tensor | None], gradient: Tensor
) -> list[Tensor | None]:
    """For an autograd function whose backward pass has computed its `result` again."""
    wanted = [tensor for tensor in tensors if tensor is not None and tensor.requires_grad]
    keeps_graph = torch.is_grad_enabled()
    found = iter(torch.autograd.grad(result, wanted, gradient, create_graph=keeps_graph))
    return [next(found) if t is not None and t.requires_grad else None for t in tensors]


def aliases_of(tensors: Sequence[Tensor | None]) -> list[Tensor | None]:
    """At which `gradients_of` can stop, so that no hook on a weight is called twice."""
    return [None if tensor is None else tensor.view_as(tensor) for tensor in tensors]
