"""The kinds of module that can be divided."""

from contextlib import suppress

from torch import Tensor, nn

LARGE_VOCABULARY = 8192  # words; a smaller one is not worth its collectives
_OF_ADAPTERS = {"base_layer", "original_module", "modules_to_save"}  # in the names that peft gives


def base_of(layer: nn.Module) -> nn.Module:
    """What an adapter, such as LoRA's, has wrapped."""
    while hasattr(layer, "base_layer"):
        layer = layer.get_submodule("base_layer")
    return layer


def input_dim(layer: nn.Module) -> int | None:
    """For a linear layer, the dimension of its weight that meets the input."""
    if isinstance(layer, nn.Linear):
        return 1
    if type(layer).__name__ == "Conv1D":  # GPT-2's
        return 0
    return None


def is_experts(module: nn.Module) -> bool:
    """Whether it holds the MLPs of many experts in stacked weights, as transformers names them."""
    down = getattr(module, "down_proj", None)
    return isinstance(down, nn.Parameter) and down.dim() == 3


def find_layers(model: nn.Module) -> dict[str, nn.Module]:
    """An adapter and all that it holds count as one."""
    layers = {}
    inner: set[nn.Module] = set()
    for name, module in model.named_modules():
        is_linear = input_dim(base_of(module)) is not None
        if module not in inner and (is_linear or is_experts(module)):
            layers[name] = module
            inner.update(module.modules())
    return layers


def find_vocabularies(model: nn.Module) -> list[dict[str, nn.Module]]:
    """For each large table or head of a transformers model, all the modules that hold it."""
    weights: dict[Tensor, None] = {}
    for module in model.modules():
        for method in ("get_input_embeddings", "get_output_embeddings"):
            with suppress(AttributeError, NotImplementedError):
                weights[getattr(module, method)().weight] = None
    found = []
    for weight in weights:
        holders = {
            name: module
            for name, module in model.named_modules()
            if weight in set(module.parameters(recurse=False))
        }
        is_plain = all(_is_plain(name, module) for name, module in holders.items())
        if holders and is_plain and len(weight) >= LARGE_VOCABULARY:
            found.append(holders)
    return found


def _is_plain(name: str, module: nn.Module) -> bool:
    """A table or a head, with no adapter, that treats each word on its own."""
    if not _OF_ADAPTERS.isdisjoint(name.split(".")):
        return False
    if isinstance(module, nn.Embedding):
        has_options = module.max_norm is not None or module.scale_grad_by_freq or module.sparse
        return not has_options and len(list(module.parameters())) == 1
    return type(module) is nn.Linear
