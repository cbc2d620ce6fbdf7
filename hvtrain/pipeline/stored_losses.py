"""Losses that layers keep as attributes, for `loss_fn` to read. They travel with the output."""

from torch import Tensor, nn

Stored = dict[str, Tensor]  # by the module's name and the attribute's


class StoredLosses:
    def __init__(self, model: nn.Module, layers: list[nn.Module]) -> None:
        self._modules = dict(model.named_modules())
        own = nn.ModuleList(layers).modules()
        custom = {module for module in own if not type(module).__module__.startswith("torch.")}
        self._custom = {name: module for name, module in self._modules.items() if module in custom}
        self._found: dict[str, tuple[nn.Module, str]] = {}

    def own(self, *, look: bool) -> Stored:
        """Those of this stage's layers. With `look`, new ones are found too."""
        if look:
            self._look()
        return {path: vars(module).get(key) for path, (module, key) in self._found.items()}  # type: ignore[misc]

    def _look(self) -> None:
        for name, module in self._custom.items():
            for key, value in vars(module).items():
                if isinstance(value, Tensor) and value.grad_fn is not None and value.numel() == 1:
                    self._found[f"{name}.{key}"] = module, key

    def put_back(self, stored: Stored) -> None:
        """Put those of earlier stages where this micro-batch's code looks for them."""
        for path, value in stored.items():
            name, _, key = path.rpartition(".")
            vars(self._modules[name])[key] = value
