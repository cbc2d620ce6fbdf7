"""The private names of PyTorch's that hvtrain leans on: the one file to check at an upgrade."""

import sys
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import _C, Tensor, nn
from torch import _check as promise_compiler
from torch import _disable_dynamo as never_compiled
from torch import _foreach_copy_ as foreach_copy_
from torch import _foreach_mul_ as foreach_mul_
from torch import _foreach_norm as foreach_norm
from torch import _fused_adamw_ as fused_adamw_
from torch import _scaled_dot_product_efficient_attention as efficient_attention
from torch._C import DisableTorchFunction as no_function_modes
from torch._C import DisableTorchFunctionSubclass as no_subclass_functions
from torch._C import _activate_gpu_trace as activate_gpu_trace
from torch._C import _are_functorch_transforms_active as inside_functorch
from torch._C import _current_autograd_node as current_node
from torch._C import _DisableTorchDispatch as no_dispatch
from torch._C import _is_fwd_grad_enabled, _len_torch_dispatch_stack, _will_engine_execute_node
from torch._C import _nn as loss_kernels  # where `functional.cross_entropy` finds its kernel
from torch._C import _swap_tensor_impl as swap_contents
from torch._functorch import apis as functorch_apis
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import _get_sequence_nr as next_node_number
from torch.cuda import _gpu_trace as gpu_trace
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.nn.modules.batchnorm import _NormBase as NormWithStatistics
from torch.overrides import _get_current_function_mode as current_function_mode
from torch.overrides import _pop_mode_temporarily as without_top_mode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import SUPPORTED_NODES as PYTREE_NODES

__all__ = [
    "PYTREE_NODES",
    "BatchNorm",
    "FakeTensorMode",
    "NormWithStatistics",
    "TorchDispatchMode",
    "activate_gpu_trace",
    "current_function_mode",
    "current_node",
    "efficient_attention",
    "foreach_copy_",
    "foreach_mul_",
    "foreach_norm",
    "fused_adamw_",
    "gpu_trace",
    "inside_functorch",
    "loss_kernels",
    "never_compiled",
    "next_node_number",
    "no_dispatch",
    "no_function_modes",
    "no_subclass_functions",
    "promise_compiler",
    "swap_contents",
    "without_top_mode",
]

COMPILED_PREFIX = "_orig_mod."  # what `torch.compile` adds to the names within a module
REPLICATE = "_replicate_for_data_parallel"  # the method by which `nn.DataParallel` copies a module
DDP_FORWARD_START = "_pre_forward"  # the method of DDP's in which a forward pass may communicate
ATTENTION_SETTING = "_attn_implementation"  # of a configuration of transformers'
# The first thing that `torch.utils.checkpoint.checkpoint` calls, in newer releases and in older.
CHECKPOINT_GENERATORS = (
    "_checkpoint_without_reentrant_generator_impl",
    "_checkpoint_without_reentrant_generator",
)

# Operators, by the names under which a dispatch mode sees them.
BLOCKING_OPERATORS = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "is_nonzero"}
READ_OPERATORS = {"_local_scalar_dense", "equal", "is_nonzero"}  # they give Python a number
LOOKUP_OPERATORS = {"embedding", "_embedding_bag", "_embedding_bag_forward_only"}
# Each with the place of its left factor among its arguments.
PRODUCT_OPERATORS = {"mm": 0, "bmm": 0, "_grouped_mm": 0, "addmm": 1, "baddbmm": 1}
ATTENTION_OPERATOR_PREFIX = "_scaled_dot_product"
COPY_OPERATORS = {"copy_", "_to_copy"}
LIST_OPERATOR_PREFIXES = ("_foreach", "_fused_adam", "_fused_sgd")  # they take lists of tensors


def version_of(tensor: Tensor) -> int:
    """It rises with each edit in place."""
    if tensor.is_inference():
        return 0
    return tensor._version  # noqa: SLF001


def base_of(view: Tensor) -> Tensor | None:
    return view._base  # noqa: SLF001


def stored_values(tensor: Tensor) -> Tensor:
    """Of a sparse tensor too, coalesced or not."""
    if tensor.is_sparse:
        return tensor._values()  # noqa: SLF001
    return tensor


def editable(leaf: Tensor) -> Tensor:
    """The same memory, but open to in-place operations, which autograd forbids on a leaf."""
    if not leaf.requires_grad:
        return leaf
    return torch.ops.aten._unsafe_view.default(leaf, leaf.shape)  # noqa: SLF001


def gradient_hooks(tensor: Tensor) -> list[Callable[..., Any]]:
    return list((tensor._backward_hooks or {}).values())  # noqa: SLF001


def will_compute_gradient(tensor: Tensor, *, if_captured: bool = True) -> bool:
    """Whether the backward pass that is running needs that of this tensor, which requires one.

    `if_captured` is the answer for a leaf whose gradient `torch.autograd.grad` is to return.
    """
    try:
        return _will_engine_execute_node(torch.autograd.graph.get_gradient_edge(tensor).node)
    except RuntimeError:
        return if_captured


def empty_wrapper(kind: Any, shape: Any, dtype: torch.dtype, device: torch.device) -> Any:
    """An instance of a subclass of Tensor, which has no memory."""
    return Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=device)  # noqa: SLF001


def saves_through_hooks(node: Any) -> bool:
    """Whether a product's node would have to fetch or compute its operands again to run twice."""
    saved = (getattr(node, f"_raw_saved_{name}", None) for name in ("mat2", "weight"))
    return any(value is not None and value.unpack_hook is not None for value in saved)


def tensor_tables(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """Where it keeps its own parameters, and its own buffers."""
    return _tables(module)[:2]


def _tables(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    return module._parameters, module._buffers, module._modules  # noqa: SLF001


def saved_buffers(module: nn.Module) -> set[str]:
    """Unlike `state_dict`, it calls no hook."""
    return tensor_tables(module)[1].keys() - vars(module)["_non_persistent_buffers_set"]


def child_table(module: nn.Module) -> dict[str, Any]:
    """Unlike `named_children`, it lists a module that is used twice under both names."""
    return _tables(module)[2]


def hooks_of(module: nn.Module) -> list[Callable[..., Any]]:
    tables = "_forward_pre_hooks", "_forward_hooks", "_backward_hooks"
    return [hook for table in tables for hook in getattr(module, table).values()]


CALL_SLOT = "_compiled_call_impl"  # an attribute that, if set, is what calling the module calls


def inner_call(module: nn.Module) -> Callable[..., Any]:
    """What calling it calls: its hooks and `forward`, compiled if `module.compile()` was called."""
    return vars(module).get(CALL_SLOT) or module._call_impl  # noqa: SLF001


def is_compiled(module: nn.Module) -> bool:
    """Whether `torch.compile` has returned it, or its `compile` has been called."""
    return bool(vars(module).get("dynamo_ctx") or vars(module).get(CALL_SLOT))


def python_references(reference: weakref.ref[Tensor]) -> int:
    """How often Python's variables and containers hold the tensor. Autograd's graph is left out."""
    if (tensor := reference()) is None:
        return 0
    count = sys.getrefcount(tensor) - 2  # less this function's variable, and the call's argument
    if tensor._use_count() > 1:  # type: ignore[attr-defined]  # noqa: SLF001
        count -= 1  # PyTorch keeps the object alive for its other owners
    return count


def can_count_references() -> bool:
    """Whether `python_references` is right for this PyTorch and this Python."""
    with torch.enable_grad(), no_dispatch():
        held = [torch.ones(2, requires_grad=True, device="cpu") * 2]
        reference = weakref.ref(held[0])
        in_a_list = python_references(reference)
        held.append(held[0].sin())  # whose node saves the tensor
        also_in_a_graph = python_references(reference)
        held.pop(0)
        only_in_a_graph = python_references(reference)
    return (in_a_list, also_in_a_graph, only_in_a_graph) == (1, 1, 0)


def mean_divisor(node: Any) -> Tensor | None:
    """What the node of a mean cross-entropy divides by: the weight of the targets that count."""
    is_nll = node.name().startswith("NllLoss")
    if is_nll and node_reduction(node) == "mean":
        return _saved_by(node, "total_weight")
    return None


def schema_of(operator: Any) -> Any:
    return operator._schema  # noqa: SLF001


def node_number(node: Any) -> int:
    return node._sequence_nr()  # noqa: SLF001


def saved_target(node: Any) -> Tensor | None:
    """What a loss function's node keeps. Unpacking it through a hook could recompute."""
    if node._raw_saved_target.unpack_hook is not None:  # noqa: SLF001
        return None
    return _saved_by(node, "target")


def after_this_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)  # noqa: SLF001


def inside_custom_function() -> bool:
    """Only the `forward` of a custom autograd function switches forward-mode autograd off."""
    return not _is_fwd_grad_enabled()


def no_dispatch_modes() -> AbstractContextManager[Any]:
    """Unlike `no_dispatch`, it leaves a subclass such as a jagged tensor its own dispatch."""
    if not _len_torch_dispatch_stack():
        return nullcontext()
    return _disable_current_modes()


def running_ddp() -> Any:
    return nn.parallel.DistributedDataParallel._active_ddp_module  # noqa: SLF001


def replica_for_data_parallel(module: nn.Module) -> nn.Module:
    return getattr(type(module), REPLICATE)(module)


def uncompiled(module: nn.Module) -> nn.Module:
    """What `torch.compile` has wrapped, or the module itself."""
    inner = getattr(module, COMPILED_PREFIX.rstrip("."), None)
    return inner if isinstance(inner, nn.Module) else module


def note_step_as_taken(optimizer: Any) -> None:
    """Or a scheduler warns that it was stepped before the optimizer."""
    optimizer._opt_called = True  # noqa: SLF001


def scale_of(scaler: torch.amp.GradScaler) -> Tensor | None:
    """Unlike `get_scale`, it does not wait for the device."""
    return scaler._scale  # noqa: SLF001


def has_context(gpu: int) -> bool:
    return _C._cuda_hasPrimaryContext(gpu)  # type: ignore[attr-defined]  # noqa: SLF001


def nccl_backend_of(group: Any) -> Any:
    return group._get_backend(torch.device("cuda"))  # noqa: SLF001


def mark_size_unknown(tensor: Tensor, usual: int) -> None:
    """The compiler may then assume nothing of its first size, so one version serves them all."""
    from torch._dynamo.decorators import mark_unbacked  # it takes seconds to import

    mark_unbacked(tensor, 0, hint_override=usual)


def flash_attention_forward(*arguments: Any) -> Tensor:
    return torch.ops.aten._flash_attention_forward(*arguments)[0]  # noqa: SLF001


VMAP_CALL = functorch_apis, "vmap_impl"  # what a function from `torch.vmap` calls
HOROVOD_CALL = "horovod.torch.mpi_ops", "_check_function"  # with which each collective begins


def node_input_count(node: Any) -> int:
    """How many elements the node of a mean, or of an element-wise loss, was given."""
    child, number = node.next_functions[0]
    if not child:
        return 0
    return torch.Size(child._input_metadata[number].shape).numel()  # noqa: SLF001


def node_reduction(node: Any) -> str | None:
    """That of a loss function's node: "none", "mean" or "sum". None for any other node."""
    reduction = _saved_by(node, "reduction")
    if reduction is None:
        return None
    return ("none", "mean", "sum")[reduction]


def node_divisor(node: Any) -> Tensor | float:
    """What the node of a division divides by. A single number on the host comes as a float."""
    with no_dispatch(), no_function_modes():  # a mode would turn a wrapped number into Python's
        divisor = _saved_by(node, "other")
        is_number = not isinstance(divisor, Tensor) or (divisor.is_cpu and divisor.numel() == 1)
        if is_number:
            return float(divisor)
        return divisor


def _saved_by(node: Any, name: str) -> Any:
    """A node shows each value that it keeps for the backward pass as `_saved_<name>`."""
    return getattr(node, f"_saved_{name}", None)
