"""bitsandbytes' 4-bit layers, made into modules that can be placed, lent and saved like any other.

Such a layer keeps the scales of its weight in a Python object, where nothing would find them. So
the same tensors are registered as its buffers too.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hvtrain.devices.patching import intercepted
from hvtrain.errors import InputError
from hvtrain.weights.slots import mark_constant


def is_4bit(weight: Any) -> bool:
    return type(weight).__name__ == "Params4bit"  # so that bitsandbytes need not be imported


def layers_in_4bit(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if any(map(is_4bit, module.parameters(False)))]


def elements_of(weight: Tensor) -> int:
    """How many numbers it stands for."""
    state: Any = getattr(weight, "quant_state", None)
    if is_4bit(weight) and state is not None:
        return torch.Size(state.shape).numel()
    return weight.numel()


def register_scales(model: nn.Module) -> None:
    """Another rank's layers, on the meta device, get the shapes that they have on their own."""
    for layer in layers_in_4bit(model):
        if not layer.weight.bnb_quantized:
            _quantise(layer.weight)
        state = layer.quant_state = layer.weight.quant_state
        scales = {"absmax": state.absmax, "quant_map": state.code}
        if state.nested:
            scales["nested_absmax"] = state.state2.absmax
            scales["nested_quant_map"] = state.state2.code
            scales["nested_offset"] = state.offset
        for name, tensor in scales.items():
            layer.register_buffer(name, mark_constant(tensor), persistent=False)
        state.as_dict = partial(_entries_of, state)
        # In evaluation on a CPU, it would repack its weight into a form that has no backward pass.
        layer.support_avx512bf16_for_cpu = False


@contextmanager
def loading_onto_meta() -> Iterator[None]:
    """Lets transformers leave out the layers of a checkpoint that is in 4 bits already."""
    from transformers.quantizers.quantizer_bnb_4bit import Bnb4BitHfQuantizer
    from transformers.quantizers.quantizer_bnb_8bit import Bnb8BitHfQuantizer

    def read(original: Any, data: Tensor, *args: Any, module: Any, **kwargs: Any) -> Any:
        if data.is_meta:
            return module.weight  # as it was built, for `register_scales` to complete
        return original(data, *args, module=module, **kwargs)

    def begin(original: Any, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        from bitsandbytes.nn import Params4bit  # slow, and so only for a model that needs it

        stack.enter_context(intercepted(Params4bit, "from_prequantized", read))

    def refuse(*_: Any, **__: Any) -> None:
        raise InputError(
            "A model in 8 bits cannot be spread over ranks. Use load_in_4bit=True, or keep all "
            "stages in one rank."
        )

    with ExitStack() as stack:
        stack.enter_context(intercepted(Bnb4BitHfQuantizer, "validate_environment", begin))
        stack.enter_context(intercepted(Bnb8BitHfQuantizer, "validate_environment", refuse))
        yield


def dequantised(layer: Any) -> Tensor:
    """Its weight, as a linear layer's."""
    from bitsandbytes.functional import dequantize_4bit

    state = layer.weight.quant_state
    if layer.weight.is_meta:
        return torch.empty(state.shape, dtype=state.dtype, device="meta")
    return dequantize_4bit(layer.weight.data, state).view(state.shape)


def _quantise(weight: Any) -> None:
    """As moving it to a device would, which passes over the meta device."""
    from bitsandbytes.functional import quantize_4bit

    values = weight.data.contiguous()
    if weight.is_meta:
        values = values.float()  # that of a checkpoint in 4 bits has their type already
        # bitsandbytes keeps a table from its first call, which must not be on the meta device.
        quantize_4bit(torch.ones(64, 1, device="cpu"), compress_statistics=True)
    weight.data, weight.quant_state = quantize_4bit(
        values,
        blocksize=weight.blocksize,
        compress_statistics=weight.compress_statistics,
        quant_type=weight.quant_type,
        quant_storage=weight.quant_storage,
    )
    weight.bnb_quantized = True


def _entries_of(state: Any, packed: bool = False) -> dict[str, Any]:
    """For a state dict, which must have the same names on every rank."""
    if not (state.absmax.is_meta and packed):
        return type(state).as_dict(state, packed)
    entries = {"absmax": state.absmax, "quant_map": state.code}
    if state.nested:
        entries["nested_absmax"] = state.state2.absmax
        entries["nested_quant_map"] = state.state2.code.clone()
    settings = torch.empty(0, dtype=torch.uint8, device="meta")  # whose length is its own rank's
    return entries | {f"quant_state.bitsandbytes__{state.quant_type}": settings}
