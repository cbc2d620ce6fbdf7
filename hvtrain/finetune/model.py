"""From a config to the module that is trained: the base model, 4-bit weights, LoRA and DPO."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NoReturn

import torch
import transformers
from accelerate import init_empty_weights
from safetensors import SafetensorError
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from hvtrain.devices.patching import intercepted
from hvtrain.errors import InputError
from hvtrain.finetune.options import FinetuneOptions
from hvtrain.finetune.preference import Preference, switch_dropout_off

# O1 keeps float32 weights, and under the other levels the Trainer adds float32 masters.
_WEIGHTS_OF_LEVEL = {
    "O0": torch.float32,
    "O1": torch.float32,
    "O2": torch.float16,
    "bf16": torch.bfloat16,
}


def quieten_libraries() -> None:
    transformers.logging.disable_progress_bar()  # every rank would draw its own


def _import_bitsandbytes() -> None:
    """On some CPUs the import would fetch a kernel from the Hub and run it. Training needs none."""
    if not (find_spec("bitsandbytes") and find_spec("kernels")):
        return
    import kernels

    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise ImportError("a fine-tune fetches no kernels")

    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)  # it would complain
    with intercepted(kernels, "get_kernel", refuse):
        import bitsandbytes  # noqa: F401


def model_options(options: FinetuneOptions, precision: str) -> dict[str, Any]:
    """For transformers' `from_pretrained`."""
    if options.lora_rank is not None:  # before peft or the quantiser does
        _import_bitsandbytes()
    dtype = _WEIGHTS_OF_LEVEL[precision]
    chosen: dict[str, Any] = {
        "dtype": dtype,
        "trust_remote_code": options.trust_remote_code,
        "use_kernels": False,  # or on a GPU it would fetch code from the Hub, and run it
    }
    if options.load_in_4bit:
        chosen["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=dtype,
        )
    return chosen


def make_trainable(model: nn.Module, options: FinetuneOptions) -> nn.Module:
    """From the loaded model to the one to train. It reads no weight's value."""
    if options.task == "dpo":
        switch_dropout_off(model)
    if options.lora_rank is not None:
        model = _with_adapters(model, options, options.lora_rank)
    if options.gradient_checkpointing:  # after peft, which would make the embeddings need gradients
        _checkpoint_layers(model, options)
    if options.task == "dpo":
        return Preference(model, options.dpo_beta)
    return model


def is_checkpointable(module: nn.Module) -> bool:
    """Whether `gradient_checkpointing` would compute it again in the backward pass."""
    return isinstance(module, GradientCheckpointingLayer)


def can_checkpoint(model: nn.Module) -> bool:
    modules = list(model.modules())
    is_allowed = any(getattr(own, "supports_gradient_checkpointing", False) for own in modules)
    return is_allowed and any(map(is_checkpointable, modules))


def require_checkpointing(model: nn.Module, options: FinetuneOptions) -> None:
    if not can_checkpoint(model):
        raise InputError(
            f"transformers has no gradient_checkpointing for {options.pretrained_model}. Remove "
            "that key. With several stages, pipeline_recompute saves memory too."
        )


def build_skeleton(options: FinetuneOptions, precision: str) -> nn.Module:
    """The module that would be trained, from config.json alone, with its weights on `meta`.

    A weight that would be held in 4 bits is a `Params4bit` that still has its whole shape.
    """
    chosen = model_options(options, precision)
    quantization = chosen.pop("quantization_config", None)
    del chosen["use_kernels"]
    config = read_model_config(options)
    with opening_model(options), init_empty_weights():
        model = transformers.AutoModelForCausalLM.from_config(config, **chosen)
    model.tie_weights()  # moving each weight to `meta` has parted them
    if quantization is not None:
        quantizer = transformers.quantizers.AutoHfQuantizer.from_config(
            quantization, pre_quantized=False
        )
        with _default_dtype(chosen["dtype"]):
            quantizer.preprocess_model(model, device_map=None)
        model.is_loaded_in_4bit = True  # by which peft chooses its layers
    return make_trainable(model.train(), options)


def read_model_config(options: FinetuneOptions) -> Any:
    name = options.pretrained_model
    if (Path(name) / "adapter_config.json").is_file():
        raise InputError(
            f"pretrained_model {name} holds adapters, not a model. Name the base model, or a "
            "merged one such as the `model` folder of a run."
        )
    with opening_model(options):
        config = transformers.AutoConfig.from_pretrained(
            name, trust_remote_code=options.trust_remote_code
        )
    has_own_code = "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or has_own_code
    is_masked = any(kind.endswith("ForMaskedLM") for kind in config.architectures or ())
    if not is_causal or is_masked or getattr(config, "is_encoder_decoder", False):
        raise InputError(
            f"pretrained_model {name} is a {config.model_type} model, not a causal language "
            "model. Name one that is, or train this one from Python: docs/pretrained.md."
        )
    return config


def most_positions(config: Any) -> int:
    """The longest sequence that the model takes."""
    positions = getattr(config.get_text_config(), "max_position_embeddings", None)
    if not isinstance(positions, int) or positions < 1:
        return sys.maxsize
    return positions


def require_weights(options: FinetuneOptions) -> None:
    """Of a folder. Those on the Hub are not fetched until they are loaded."""
    folder = Path(options.pretrained_model)
    if folder.is_dir() and not [*folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin")]:
        raise InputError(
            f"pretrained_model {folder} holds no weights. Copy the model's safetensors files there."
        )


def describe_model(skeleton: nn.Module, options: FinetuneOptions) -> str:
    weights = list(skeleton.parameters())
    trained = sum(weight.numel() for weight in weights if weight.requires_grad)
    frozen = sum(weight.numel() for weight in weights) - trained
    task = {"sft": "SFT", "dpo": "DPO", None: "a fine-tune"}[options.task]
    return f"{task} of {options.pretrained_model}: {trained:,} weights trained, {frozen:,} frozen"


@contextmanager
def opening_model(options: FinetuneOptions) -> Iterator[None]:
    """Around a call of transformers that reads the model's files."""
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, SafetensorError) as error:
        name = options.pretrained_model
        if "trust_remote_code" in str(error):
            raise InputError(
                f"pretrained_model {name} comes with Python code of its own, which would run on "
                "this machine. If you have read it and trust it, set trust_remote_code to true."
            ) from None
        reason = " ".join(str(error).split())
        raise InputError(
            f"Cannot open pretrained_model {name}. It must be a name on the Hub or a model's "
            f"folder. transformers says: {reason:.400}"
        ) from None


def _checkpoint_layers(model: Any, options: FinetuneOptions) -> None:
    require_checkpointing(model, options)
    enable = getattr(model, "activation_checkpointing_enable", None)  # its name in later releases
    (enable or model.gradient_checkpointing_enable)({"use_reentrant": False})
    model.disable_input_require_grads()  # which only the reentrant kind needs


def _with_adapters(model: nn.Module, options: FinetuneOptions, rank: int) -> nn.Module:
    import peft  # slow, and only LoRA needs it

    names = [name for name, _ in model.named_modules()]
    for target in options.lora_targets or ():
        # peft passes over a name that matches nothing, so long as another matches.
        if not any(f".{name}".endswith(f".{target}") for name in names):
            raise InputError(
                f"lora_targets names {target!r}, which is no layer of {options.pretrained_model}. "
                f"Choose among {', '.join(_names_of_linear_layers(model))}."
            )
    config = peft.LoraConfig(
        r=rank,
        lora_alpha=options.lora_alpha or 2 * rank,
        lora_dropout=options.lora_dropout,
        target_modules=options.lora_targets or "all-linear",
        task_type="CAUSAL_LM",
    )
    try:
        return peft.get_peft_model(model, config)
    except ValueError as error:
        raise InputError(
            f"peft cannot add LoRA to {options.pretrained_model}: {error!s:.200}. Set "
            f"lora_targets to some of {', '.join(_names_of_linear_layers(model))}."
        ) from None


def _names_of_linear_layers(model: nn.Module) -> list[str]:
    kinds = (nn.Linear, transformers.Conv1D)
    names = (name for name, module in model.named_modules() if isinstance(module, kinds))
    return sorted({name.rpartition(".")[2] for name in names})


@contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)
