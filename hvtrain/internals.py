"""The private names of PyTorch's that hvtrain leans on: the one file to check at an upgrade."""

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
from torch.autograd import _get_sequence_nr as next_node_number
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.nn.modules.batchnorm import _NormBase as NormWithStatistics
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

__all__ = [
    "BatchNorm",
    "NormWithStatistics",
    "TorchDispatchMode",
    "activate_gpu_trace",
    "current_node",
    "foreach_copy_",
    "foreach_mul_",
    "foreach_norm",
    "inside_functorch",
    "never_compiled",
    "next_node_number",
    "no_dispatch",
    "no_function_modes",
    "promise_compiler",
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
    return module._parameters, module._buffers  # noqa: SLF001


def child_table(module: nn.Module) -> dict[str, Any]:
    """Unlike `named_children`, it lists a module that is used twice under both names."""
    return module._modules  # noqa: SLF001


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or module._backward_hooks)  # noqa: SLF001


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


def mark_size_unknown(tensor: Tensor, usual: int) -> None:
    """The compiler may then assume nothing of its first size, so one version serves them all."""
    from torch._dynamo.decorators import mark_unbacked  # it takes seconds to import

    mark_unbacked(tensor, 0, hint_override=usual)


def flash_attention_forward(*arguments: Any) -> Tensor:
    return torch.ops.aten._flash_attention_forward(*arguments)[0]  # noqa: SLF001
