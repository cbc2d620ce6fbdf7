"""`apex.amp` on today's PyTorch: use `from hvtrain import amp` for `from apex import amp`."""

from hvtrain.amp.casts import (
    disable_casts,
    float_function,
    half_function,
    promote_function,
    register_float_function,
    register_half_function,
    register_promote_function,
)
from hvtrain.amp.interface import initialize, load_state_dict, master_params, scale_loss, state_dict

__all__ = [
    "disable_casts",
    "float_function",
    "half_function",
    "initialize",
    "load_state_dict",
    "master_params",
    "promote_function",
    "register_float_function",
    "register_half_function",
    "register_promote_function",
    "scale_loss",
    "state_dict",
]
