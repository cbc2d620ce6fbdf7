"""Tells the evaluation mode in which a loader leaves a model from one that the program chose."""

from collections.abc import Collection, Iterator

from torch import nn

from hvtrain.internals import NormWithStatistics


def left_in_evaluation_mode(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost pretrained models, or parts of such, that are as their loader left them.

    Any other module is made in training mode, so it was the program that took it out of that.
    """
    # A wrapper of peft's or of torch.compile's has the mode of what it wraps.
    is_wrapper = _is_from(module, "peft") or type(module).__name__ == "OptimizedModule"
    is_list = isinstance(module, nn.ModuleList | nn.ModuleDict)  # it may be a loaded model's
    if _is_pretrained(module):
        was_built_here = getattr(getattr(module, "config", None), "name_or_path", None) == ""
        if not (module.training or was_built_here):
            yield module
    elif module.training or is_wrapper or is_list:
        for child in module.children():
            yield from left_in_evaluation_mode(child)


def start_training(model: nn.Module, loaded: Collection[nn.Module]) -> None:
    """Put the `loaded` modules in training mode, but for their frozen models and frozen norms."""
    is_prompt_tuned = any(map(_learns_a_prompt, model.modules()))
    woken: set[nn.Module] = set()
    for root in left_in_evaluation_mode(model):
        is_trained = any(weight.requires_grad for weight in root.parameters())
        if root in loaded and (is_trained or is_prompt_tuned):
            woken.update(_to_wake(root, all_frozen=is_prompt_tuned))
    if not woken:
        return
    for module in model.modules():  # so does a wrapper that took its mode from them
        if not woken.isdisjoint(module.modules()):
            woken.add(module)
    resting = {module for module in model.modules() if not (module.training or module in woken)}
    model.train()  # from the top, since a module's own train() may hold a part of it back
    modes = {module: module.training and module not in resting for module in model.modules()}
    for module, mode in modes.items():
        if module.training != mode:
            module.train(mode)


def _to_wake(module: nn.Module, *, all_frozen: bool) -> Iterator[nn.Module]:
    """`all_frozen` says that a model is trained through, although none of its weights is."""
    weights = list(module.parameters())
    is_frozen = bool(weights) and not any(weight.requires_grad for weight in weights)
    is_model = hasattr(module, "from_pretrained") and _is_pretrained(module)
    if is_frozen and (isinstance(module, NormWithStatistics) or (is_model and not all_frozen)):
        return
    yield module
    for child in module.children():
        yield from _to_wake(child, all_frozen=all_frozen)


def _is_pretrained(module: nn.Module) -> bool:
    if _is_from(module, "peft") or _is_from(module, "torch"):
        return False
    return _is_from(module, "transformers") or hasattr(type(module), "from_pretrained")


def _learns_a_prompt(module: nn.Module) -> bool:
    return _is_from(module, "peft") and hasattr(module, "prompt_encoder")


def _is_from(module: nn.Module, package: str) -> bool:
    return type(module).__module__.partition(".")[0] == package
