"""The private names of PyTorch's that hvtrain leans on: the one file to check at an upgrade."""

import sys
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch import _check as promise_compiler
from torch import _disable_dynamo as never_compiled
from torch import _foreach_copy_ as foreach_copy_
from torch import _foreach_mul_ as foreach_mul_
from torch import _foreach_norm as foreach_norm
from torch._C import DisableTorchFunction as no_function_modes
from torch._C import _activate_gpu_trace as activate_gpu_trace
from torch._C import _are_functorch_transforms_active as inside_functorch
from torch._C import _current_autograd_node as current_node
from torch._C import _DisableTorchDispatch as no_dispatch
from torch._C import _is_fwd_grad_enabled, _len_torch_dispatch_stack
from torch._C import _nn as loss_kernels  # where `functional.cross_entropy` finds its kernel
from torch._C import _swap_tensor_impl as swap_contents
from torch._functorch import apis as functorch_apis
from torch.autograd import _get_sequence_nr as next_node_number
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.nn.modules.batchnorm import _NormBase as NormWithStatistics
from torch.overrides import _get_current_function_mode as current_function_mode
from torch.overrides import _pop_mode_temporarily as without_top_mode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

__all__ = [
    "BatchNorm",
    "NormWithStatistics",
    "TorchDispatchMode",
    "activate_gpu_trace",
    "current_function_mode",
    "current_node",
    "foreach_copy_",
    "foreach_mul_",
    "foreach_norm",
    "inside_functorch",
    "loss_kernels",
    "never_compiled",
    "next_node_number",
    "no_dispatch",
    "no_function_modes",
    "promise_compiler",
    "swap_contents",
    "without_top_mode",
]


def version_of(tensor: Tensor) -> int:
    """It rises with each edit in place."""
    return 0 if tensor.is_inference() else tensor._version  # noqa: SLF001


def base_of(view: Tensor) -> Tensor | None:
    return view._base  # noqa: SLF001


def stored_values(tensor: Tensor) -> Tensor:
    """Of a sparse tensor too, coalesced or not."""
    return tensor._values() if tensor.is_sparse else tensor  # noqa: SLF001


def editable(leaf: Tensor) -> Tensor:
    """The same memory, but open to in-place operations, which autograd forbids on a leaf."""
    if not leaf.requires_grad:
        return leaf
    return torch.ops.aten._unsafe_view.default(leaf, leaf.shape)  # noqa: SLF001


def gradient_hooks(tensor: Tensor) -> list[Callable[..., Any]]:
    return list((tensor._backward_hooks or {}).values())  # noqa: SLF001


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
    tables = module._forward_pre_hooks, module._forward_hooks, module._backward_hooks  # noqa: SLF001
    return [hook for table in tables for hook in table.values()]


CALL_SLOT = "_compiled_call_impl"  # an attribute that, if set, is what calling the module calls


def inner_call(module: nn.Module) -> Callable[..., Any]:
    """What calling it calls: its hooks and `forward`, compiled if `module.compile()` was called."""
    return vars(module).get(CALL_SLOT) or module._call_impl  # noqa: SLF001


def python_references(reference: weakref.ref[Tensor]) -> int:
    """How often Python's variables and containers hold the tensor. Autograd's graph is left out."""
    if (tensor := reference()) is None:
        return 0
    return sys.getrefcount(tensor) - 2 - (tensor._use_count() > 1)  # type: ignore[attr-defined]  # noqa: SLF001


def can_count_references() -> bool:
    """Whether `python_references` is right for this PyTorch and this Python."""
    with torch.enable_grad(), no_dispatch():
        held = [torch.ones(2, requires_grad=True, device="cpu") * 2]
        reference, counts = weakref.ref(held[0]), []
        for change in (lambda: None, lambda: held.append(held[0].sin()), lambda: held.pop(0)):
            change()
            counts.append(python_references(reference))
    return counts == [1, 1, 0]


def mean_divisor(node: Any) -> Tensor | None:
    """What the node of a mean cross-entropy divides by: the weight of the targets that count."""
    is_nll = node.name().startswith("NllLoss")
    return _saved_by(node, "total_weight") if is_nll and node_reduction(node) == "mean" else None


def schema_of(operator: Any) -> Any:
    return operator._schema  # noqa: SLF001


def node_number(node: Any) -> int:
    return node._sequence_nr()  # noqa: SLF001


def saved_target(node: Any) -> Tensor | None:
    """What a loss function's node keeps. Unpacking it through a hook could recompute."""
    return node._saved_target if node._raw_saved_target.unpack_hook is None else None  # noqa: SLF001


def after_this_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)  # noqa: SLF001


def inside_custom_function() -> bool:
    """Only the `forward` of a custom autograd function switches forward-mode autograd off."""
    return not _is_fwd_grad_enabled()


def no_dispatch_modes() -> AbstractContextManager[Any]:
    """Unlike `no_dispatch`, it leaves a subclass such as a jagged tensor its own dispatch."""
    return _disable_current_modes() if _len_torch_dispatch_stack() else nullcontext()


def running_ddp() -> Any:
    return nn.parallel.DistributedDataParallel._active_ddp_module  # noqa: SLF001


def replica_for_data_parallel(module: nn.Module) -> nn.Module:
    return type(module)._replicate_for_data_parallel(module)  # noqa: SLF001


def scale_of(scaler: torch.amp.GradScaler) -> Tensor | None:
    """Unlike `get_scale`, it does not wait for the device."""
    return scaler._scale  # noqa: SLF001


def has_context(gpu: int) -> bool:
    return torch._C._cuda_hasPrimaryContext(gpu)  # type: ignore[attr-defined]  # noqa: SLF001


def nccl_backend_of(group: Any) -> Any:
    return group._get_backend(torch.device("cuda"))  # noqa: SLF001


def mark_size_unknown(tensor: Tensor, usual: int) -> None:
    """The compiler may then assume nothing of its first size, so one version serves them all."""
    from torch._dynamo.decorators import mark_unbacked  # it takes seconds to import

    mark_unbacked(tensor, 0, hint_override=usual)


def flash_attention_forward(*arguments: Any) -> Tensor:
    return torch.ops.aten._flash_attention_forward(*arguments)[0]  # noqa: SLF001


VMAP_CALL = functorch_apis, "vmap_impl"  # what a function from `torch.vmap` calls


def node_input_count(node: Any) -> int:
    """How many elements the node of a mean, or of an element-wise loss, was given."""
    child, number = node.next_functions[0]
    return torch.Size(child._input_metadata[number].shape).numel() if child else 0  # noqa: SLF001


def node_reduction(node: Any) -> str | None:
    """That of a loss function's node: "none", "mean" or "sum". None for any other node."""
    reduction = _saved_by(node, "reduction")
    return None if reduction is None else ("none", "mean", "sum")[reduction]


def node_divisor(node: Any) -> Tensor | float:
    """What the node of a division divides by. A single number on the host comes as a float."""
    with no_dispatch(), no_function_modes():  # a mode would turn a wrapped number into Python's
        divisor = _saved_by(node, "other")
        is_number = not isinstance(divisor, Tensor) or (divisor.is_cpu and divisor.numel() == 1)
        return float(divisor) if is_number else divisor


def _saved_by(node: Any, name: str) -> Any:
    """A node shows each value that it keeps for the backward pass as `_saved_<name>`."""
    return getattr(node, f"_saved_{name}", None)
