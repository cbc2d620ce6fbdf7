"""A copy of a model on the host, with its adapters merged into it and no weight in 4 bits."""

import copy
import warnings
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from hvtrain.errors import InputError
from hvtrain.weights.quantised import dequantised, layers_in_4bit
from hvtrain.weights.slots import tensors_of

_TRANSPOSED = "_hvtrain_transposed"


def has_adapters(model: nn.Module) -> bool:
    return any(hasattr(module, "adapter_layer_names") for module in model.modules())


def host_copy(model: nn.Module, value_of: Callable[[Tensor], Tensor]) -> Any:
    """Other ranks' weights stay on the meta device. `value_of` may be a collective."""
    stand_ins: dict[int, Any] = {}
    for tensor in tensors_of([model]):
        value = value_of(tensor).detach()
        if not value.is_meta:
            value = value.to("cpu", copy=True)
        if isinstance(tensor, nn.Parameter):
            value = nn.Parameter(value, requires_grad=False)
        stand_ins[id(tensor)] = value
    for layer in layers_in_4bit(model):
        stand_ins[id(layer)] = _as_linear(layer, stand_ins)
    twin = copy.deepcopy(model, stand_ins)
    for module in twin.modules():
        if getattr(module, "is_loaded_in_4bit", False) and "hf_quantizer" in vars(module):
            vars(module)["hf_quantizer"].remove_quantization_config(module)
    return twin


def merged(twin: Any) -> Any:
    """By peft's own code, which changes the `host_copy`."""
    if has_adapters(twin):
        twin = _without_adapters(twin)
    elif hasattr(twin, "get_base_model"):
        if twin.active_peft_config.is_prompt_learning:
            raise InputError("A learnt prompt cannot be merged into a model. Leave merge out.")
        twin = twin.get_base_model()
    for module in twin.modules():
        if vars(module).get(_TRANSPOSED):
            module.weight.data = module.weight.data.T.contiguous()
    return twin


def _without_adapters(twin: Any) -> Any:
    from peft.tuners import lora

    if not hasattr(twin, "merge_and_unload"):
        raise InputError(
            f"merge=True needs a model from peft's get_peft_model, not a {type(twin).__name__}. "
            "If it holds one, name that with part=."
        )
    for name, module in twin.named_modules():
        if not isinstance(module, lora.LoraLayer):
            continue
        if len({weight.is_meta for weight in module.parameters()}) > 1:
            raise InputError(
                f"'{name}' adapts a weight that another rank holds too, so it cannot be merged "
                "here. Save the adapters, and merge them with peft in one process."
            )
        if type(module).__name__ == "Linear4bit":  # which would quantise the sum again
            module.__class__ = lora.Linear
    with warnings.catch_warnings(action="ignore"):  # of weights on the meta device
        plain = twin.merge_and_unload()
    # peft compares their addresses, and all are equal on the meta device.
    if getattr(getattr(plain, "config", None), "tie_word_embeddings", False):
        head = plain.get_output_embeddings()
        if head is not None and head.weight is not plain.get_input_embeddings().weight:
            plain.config.tie_word_embeddings = False
    return plain


def _as_linear(layer: Any, stand_ins: dict[int, Any]) -> nn.Linear:
    linear = nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta")
    weight = dequantised(layer)
    if not weight.is_meta:
        weight = weight.cpu()
    linear.weight = nn.Parameter(weight, requires_grad=False)
    if layer.bias is not None:
        linear.bias = stand_ins[id(layer.bias)]
    # GPT-2's layers store their weights the other way round.
    vars(linear)[_TRANSPOSED] = not issubclass(getattr(layer, "source_cls", nn.Linear), nn.Linear)
    return linear
