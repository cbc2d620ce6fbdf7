"""NVIDIA apex's fused Adam and layer norm, where they are installed."""

from importlib.machinery import PathFinder
from importlib.util import find_spec
from typing import Any, Literal

from hvtrain.errors import InputError, require_choice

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
    require_choice("name", name, ("FusedAdam", "FusedLayerNorm"))
    found = which_apex()
    if found == "absent":
        raise InputError(f"{name} needs NVIDIA's apex, which is not installed. {INSTALL_APEX}")
    if found == "unrelated":
        raise InputError(
            f"{name} needs NVIDIA's apex, but the installed `apex` is another package: the one on "
            f"PyPI is an unrelated web toolkit. Run `pip uninstall apex`. {INSTALL_APEX}"
        )
    try:
        return _import(name)
    except ImportError as error:
        raise InputError(
            f"{name} needs apex's CUDA extensions, built for this PyTorch, and they do not load "
            f"({error}). {INSTALL_APEX}"
        ) from error


def _import(name: str) -> Any:
    """With its CUDA extension, which apex itself would miss only at the first use."""
    if name == "FusedAdam":
        import amp_C  # noqa: F401
        from apex.optimizers import FusedAdam

        return FusedAdam
    import fused_layer_norm_cuda  # noqa: F401
    from apex.normalization import FusedLayerNorm

    return FusedLayerNorm
