"""Logits that are not computed until something needs all of them."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import handle_torch_function, has_torch_function

from hvtrain.internals import empty_wrapper, no_function_modes, no_subclass_functions
from hvtrain.pipeline.logits.cross_entropy import cross_entropy
from hvtrain.pipeline.logits.formula import Formula, Product, aliases_of, gradients_of
from hvtrain.tensor_parallel.vocabulary import Vocabulary
from hvtrain.tree import flatten, map_tensors, unflatten

_PROPERTIES = {
    *("shape", "ndim", "dtype", "device", "layout", "itemsize", "requires_grad", "grad_fn"),
    *("is_cpu", "is_cuda", "is_meta", "is_nested", "is_sparse", "is_leaf", "_base"),
}
_QUERIES = {"size", "dim", "numel", "is_floating_point", "is_complex", "__len__", "_use_count"}
_ELEMENTWISE = {
    *("float", "to", "type_as", "contiguous"),
    *("add", "sub", "mul", "div", "true_divide", "neg", "tanh", "sigmoid", "clone"),
    *("__add__", "__radd__", "__sub__", "__mul__", "__rmul__", "__truediv__"),
}
_RESHAPES = {"view", "reshape", "flatten", "squeeze", "unsqueeze"}

# From a cross-entropy's targets and the index that it ignores, to how many rows it must compute.
RowCounter = Callable[[Tensor, int], int]


class Family:
    """The result of one linear layer, and all that has been made of it.

    Its members have the shape of all the logits, and formulas for the `vocabulary`'s own words.
    """

    def __init__(self, count_rows: RowCounter, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.count_rows = count_rows
        self.has_graph = torch.is_grad_enabled()
        self.is_computed = False
        self.is_below_autograd = False  # whether its values were first needed by a kernel
        self.members: list[weakref.ref[Deferred]] = []

    def compute(self) -> None:
        """All at once and in their order, since one may be edited, or be a view of another."""
        if self.is_computed:
            return
        self.is_computed = True
        with no_function_modes(), torch.set_grad_enabled(self.has_graph):
            for reference in self.members:
                if (member := reference()) is not None:
                    member.compute()

    def adopt(self, other: "Family") -> None:
        for reference in other.members:
            if (member := reference()) is not None:
                member.family = self
        self.members += other.members
        other.members = []


class _Call(NamedTuple):
    func: Callable[..., Tensor]
    args: Any
    kwargs: dict[str, Any]


class Deferred(Tensor):
    """It has a shape, a type and a device, but no memory."""

    formula: Formula
    family: Family
    call: _Call | None  # that made it of others
    value: Tensor | None

    def compute(self) -> None:
        """For its family to call."""
        if self.call is None:
            self.value = self.family.vocabulary.joined(self.formula.compute())
        else:
            args, kwargs = map_tensors(_value_of, (self.call.args, self.call.kwargs))
            self.value = self.call.func(*args, **kwargs)
        self.call = None

    def columns(self, which: slice) -> Tensor:
        """Without a graph, and without computing the others."""
        with no_function_modes(), torch.no_grad():
            if self.value is None:
                vocabulary = self.family.vocabulary
                return vocabulary.joined(self.formula.compute(vocabulary.own_columns(which)), which)
            return self.value[..., which].detach()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name == "__get__":
            name = getattr(func.__self__, "__name__", name)
        if name in _PROPERTIES or name in _QUERIES or name == "__hash__":
            with no_subclass_functions():
                return func(*args, **kwargs)
        families = {tensor.family for tensor in _deferred_in((args, kwargs))}
        if any(family.is_below_autograd for family in families):
            with no_subclass_functions():  # only the wrappers have a graph
                return func(*args, **kwargs)
        if all(not f.is_computed and f.has_graph == torch.is_grad_enabled() for f in families):
            with no_function_modes():
                result = _defer(name, _Call(func, args, kwargs))
            if result is not None:
                return result
        args, kwargs = map_tensors(_value_of, (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """TorchScript and extensions get here without passing `__torch_function__`."""
        for tensor in _deferred_in((args, kwargs)):
            tensor.family.is_below_autograd |= not tensor.family.is_computed
        args, kwargs = map_tensors(_value_of, (args, kwargs or {}))
        return func(*args, **kwargs)


def deferred_linear(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, *, family: Family
) -> Tensor:
    """A mode sees this as one call, and brings its operands to one device as it would any."""
    if has_torch_function((hidden, weight)):
        operands = hidden, weight
        return handle_torch_function(deferred_linear, operands, hidden, weight, bias, family=family)
    dtype = hidden.dtype
    if torch.is_autocast_enabled(hidden.device.type) and dtype != torch.float64:
        dtype = torch.get_autocast_dtype(hidden.device.type)
    elif dtype != weight.dtype:
        return nn.functional.linear(hidden, weight, bias)  # which says what is wrong
    # A copy, since the model may edit its hidden state before it uses the logits.
    product = Product(hidden.to(dtype, copy=True), weight, bias)
    return _new(Formula([product], lambda products, _: products[0]), dtype, family, None)


class _Link(torch.autograd.Function):
    """Gives a `Deferred` a graph, for code that takes its gradient without asking its value."""

    @staticmethod
    def forward(
        ctx: Any, formula: Formula, vocabulary: Vocabulary, dtype: torch.dtype, *_: Any
    ) -> Tensor:
        ctx.formula = formula
        ctx.own = vocabulary.own
        shape = *formula.shape[:-1], vocabulary.size
        return empty_wrapper(Deferred, shape, dtype, formula.products[0].hidden.device)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        with torch.enable_grad():
            tensors = aliases_of(ctx.formula.tensors)
            logits = Formula.of(tensors, ctx.formula.tail).compute()
        own = gradient[..., ctx.own.start : ctx.own.stop]
        return None, None, None, *gradients_of(logits, tensors, own)


def _new(formula: Formula, dtype: torch.dtype, family: Family, call: _Call | None) -> Deferred:
    with no_function_modes():
        logits = _Link.apply(formula, family.vocabulary, dtype, *formula.tensors)
    logits.formula = formula
    logits.family = family
    logits.call = call
    logits.value = None
    family.members.append(weakref.ref(logits))
    return logits


def _defer(name: str, call: _Call) -> Tensor | None:
    """None if the call needs the logits' values."""
    if call.func is nn.functional.cross_entropy:
        return _cross_entropy(*call.args, **call.kwargs)
    if not call.args or not isinstance(logits := call.args[0], Deferred) or "out" in call.kwargs:
        return None
    if name in _ELEMENTWISE:
        return _elementwise(logits, call)
    if name in _RESHAPES:
        shaped = torch.empty((), dtype=logits.dtype, device="meta").expand(logits.shape)
        shaped = call.func(shaped, *call.args[1:], **call.kwargs)
        if shaped.shape[-1:] != logits.shape[-1:] or shaped.dtype != logits.dtype:
            return None
        formula = logits.formula.with_rows(lambda t: t.reshape(*shaped.shape[:-1], t.size(-1)))
        return _new(formula, logits.dtype, logits.family, call)
    if name == "__getitem__" and _keeps_all_columns(call.args[1], logits.dim()):
        formula = logits.formula.with_rows(lambda hidden: hidden[call.args[1]])
        return _new(formula, logits.dtype, logits.family, call)
    return None


def _elementwise(logits: Deferred, call: _Call) -> Tensor | None:
    operands, structure = flatten((call.args, call.kwargs))
    if not all(_goes_along(operand, logits) for operand in operands):
        return None

    func = call.func  # the graph keeps the tail, which must not keep the call's operands

    def apply(values: Sequence[Tensor]) -> Tensor:
        args, kwargs = unflatten(values, structure)
        return func(*args, **kwargs)

    # A call on no rows gives the result's type and device.
    sample = apply([_without_rows(operand) for operand in operands])
    if sample.device != logits.device:
        return None

    products: list[Product] = []
    sources = []  # for each operand, a function like a formula's tail
    for operand in operands:
        if isinstance(operand, Deferred):
            sources.append(_tail_from(operand.formula, len(products)))
            products += operand.formula.products
            if operand.family is not logits.family:
                logits.family.adopt(operand.family)
        else:
            sources.append(_columns_of(operand.clone(), logits.family.vocabulary.own))

    def tail(parts: Sequence[Tensor], columns: slice) -> Tensor:
        return apply([source(parts, columns) for source in sources])

    return _new(Formula(products, tail), sample.dtype, logits.family, call)


def _goes_along(operand: Tensor, logits: Deferred) -> bool:
    """Whether it is logits of the same shape, or a constant for all words or for each word."""
    if isinstance(operand, Deferred):
        return operand.shape == logits.shape and operand.formula.shape == logits.formula.shape
    if operand.requires_grad or operand.dim() > min(2, logits.dim()):
        return False
    return operand.numel() == 1 or operand.numel() == operand.size(-1) == logits.size(-1)


def _without_rows(operand: Tensor) -> Tensor:
    if isinstance(operand, Deferred):
        return torch.empty(0, operand.size(-1), dtype=operand.dtype, device=operand.device)
    return operand


def _tail_from(formula: Formula, first: int) -> Callable[[Sequence[Tensor], slice], Tensor]:
    tail = formula.tail
    count = len(formula.products)
    return lambda parts, columns: tail(parts[first : first + count], columns)


def _columns_of(constant: Tensor, own: range) -> Callable[[Sequence[Tensor], slice], Tensor]:
    if constant.numel() == 1:
        return lambda *_: constant.reshape(constant.shape[-1:])
    return lambda _, columns: constant.flatten()[own.start : own.stop][columns]


def _keeps_all_columns(index: Any, dimensions: int) -> bool:
    if not isinstance(index, tuple):
        index = (index,)
    if not all(item is ... or isinstance(item, slice) or type(item) is int for item in index):
        return False
    stops_short = ... not in index and len(index) < dimensions
    return stops_short or index[-1] is ... or index[-1] == slice(None)


def _cross_entropy(
    logits: Tensor,
    target: Tensor,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    **others: Any,
) -> Tensor | None:
    """`functional.cross_entropy` passes all but its first two arguments on by name."""
    if not isinstance(logits, Deferred) or any(other is not None for other in others.values()):
        return None
    is_usual = logits.dim() == 2 and target.shape == logits.shape[:1] and len(target) > 0
    if not is_usual or target.dtype != torch.int64 or target.device != logits.device:
        return None
    rows = max(1, logits.family.count_rows(target, ignore_index))
    loss = cross_entropy(
        logits.formula,
        logits.family.vocabulary,
        target,
        rows,
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
    )
    if torch.is_autocast_enabled(logits.device.type):  # which takes this loss in float32
        return loss
    return loss.to(logits.dtype)


def _deferred_in(tree: Any) -> list[Deferred]:
    return [tensor for tensor in flatten(tree)[0] if isinstance(tensor, Deferred)]


def _value_of(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, Deferred):
        return tensor
    tensor.family.compute()
    assert tensor.value is not None
    return tensor.value
