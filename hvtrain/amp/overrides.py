"""An opt level, with the properties that a caller of `initialize` overrides."""

from dataclasses import replace
from typing import Any

import torch

from hvtrain.errors import InputError
from hvtrain.weights.levels import OptLevel, find_level


def choose_level(
    opt_level: str,
    cast_model_type: Any,
    patch_torch_functions: Any,
    keep_batchnorm_fp32: Any,
    master_weights: Any,
    loss_scale: Any,
) -> OptLevel:
    level = find_level(opt_level)
    if opt_level == "O0":
        level = replace(level, model_dtype=torch.float32)
    if cast_model_type is not None:
        level = replace(
            level, model_dtype=require_dtype("cast_model_type", cast_model_type or None)
        )
    if patch_torch_functions is not None:
        patched = _flag("patch_torch_functions", patch_torch_functions)
        dtype = level.autocast_dtype or torch.float16
        level = replace(level, autocast_dtype=dtype if patched else None)
    if keep_batchnorm_fp32 is not None:
        kept = _flag("keep_batchnorm_fp32", keep_batchnorm_fp32)
        level = replace(level, keep_batchnorm_fp32=kept)
    if master_weights is not None:
        level = replace(level, master_weights=_flag("master_weights", master_weights))
    if loss_scale is not None:
        level = replace(level, loss_scale=loss_scale)
    asks_for_masters = master_weights is not None and level.master_weights
    if level.autocast_dtype and (
        asks_for_masters or level.model_dtype not in (None, torch.float32)
    ):
        raise InputError(
            f"opt_level={opt_level!r} with these overrides casts each operation, so the weights "
            "stay in float32 and need no masters. Drop the overrides, or use 'O2' alone."
        )
    return level


def require_dtype(name: str, value: Any) -> torch.dtype | None:
    if value is not None and not (isinstance(value, torch.dtype) and value.is_floating_point):
        raise InputError(f"{name}={value!r} must be a floating type, such as torch.float16.")
    return value


def _flag(name: str, value: Any) -> bool:
    if value not in (True, False, "True", "False"):
        raise InputError(f"{name}={value!r} must be True or False.")
    return value in (True, "True")
