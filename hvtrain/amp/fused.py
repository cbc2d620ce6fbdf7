"""NVIDIA apex's fused Adam and layer norm, where they are installed."""

from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import find_spec
from typing import Any, Literal

from hvtrain.errors import InputError, require_choice

_HOMES = {
    "FusedAdam": ("apex.optimizers", "amp_C"),
    "FusedLayerNorm": ("apex.normalization", "fused_layer_norm_cuda"),
}
INSTALL_APEX = (
    "Clone https://github.com/NVIDIA/apex and, on a machine with CUDA, run "
    "`APEX_CPP_EXT=1 APEX_CUDA_EXT=1 pip install --no-build-isolation .` in it."
)


def which_apex() -> Literal["nvidia", "unrelated", "absent"]:
    """What `import apex` would find. It is not imported, because PyPI's `apex` fails when it is."""
    spec = find_spec("apex")
    if spec is None or spec.origin is None:  # a bare folder of that name, such as a git clone
        return "absent"
    folders = list(spec.submodule_search_locations or ())
    parts = ("optimizers", "normalization")
    if all(PathFinder.find_spec(part, folders) for part in parts):
        return "nvidia"
    return "unrelated"


def fused_class(name: str) -> Any:
    """apex's FusedAdam or FusedLayerNorm."""
    require_choice("name", name, _HOMES)
    found = which_apex()
    if found == "absent":
        raise InputError(f"{name} needs NVIDIA's apex, which is not installed. {INSTALL_APEX}")
    if found == "unrelated":
        raise InputError(
            f"{name} needs NVIDIA's apex, but the installed `apex` is another package: the one on "
            f"PyPI is an unrelated web toolkit. Run `pip uninstall apex`. {INSTALL_APEX}"
        )
    home, extension = _HOMES[name]
    try:
        import_module(extension)
        return getattr(import_module(home), name)
    except (ImportError, AttributeError) as error:
        raise InputError(
            f"{name} needs apex's CUDA extensions, built for this PyTorch, and they do not load "
            f"({error}). {INSTALL_APEX}"
        ) from error
