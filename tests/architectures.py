"""Every architecture of the installed transformers, shrunk, with a batch for each kind of head."""

import re

import torch
import transformers
from torch import nn
from transformers.models.auto import modeling_auto

HEADS = {
    "CausalLM": "CAUSAL_LM",
    "MaskedLM": "MASKED_LM",
    "Seq2SeqLM": "SEQ_TO_SEQ_CAUSAL_LM",
    "SequenceClassification": "SEQUENCE_CLASSIFICATION",
    "TokenClassification": "TOKEN_CLASSIFICATION",
    "QuestionAnswering": "QUESTION_ANSWERING",
    "MultipleChoice": "MULTIPLE_CHOICE",
    "ImageClassification": "IMAGE_CLASSIFICATION",
}
WORDS, PAD, START, END = 80, 0, 1, 2
PIXELS = 64
MOST_PARAMETERS = 5_000_000

# The first pattern that matches the whole name of a setting gives its value.
SIZES = {
    r"pad_token_id|num_kv_shared_layers": PAD,
    r"(bos|cls|decoder_start)_token_id": START,
    r"(eos|sep)_token_id": END,
    r"n_group|topk_group|first_k_dense_replace": 1,
    r"num_experts_per_tok|moe_(top)?k": 2,
    r"(num_)?(en|de)coder_layers": 2,
    r"(num|n)_(hidden_)?layers?": 4,
    r"(num_|n_|(en|de)coder_)?(attention_|key_value_)?heads?": 2,
    r"(moe_)?(num|n)_(local_|routed_)?experts": 4,
    r"qk_(rope|nope)_head_dim|rotary_dim": 8,
    r"(global_|v_)?head_dim|d_(kv|head)|kv_channels": 16,
    r"hidden_size_per_layer_input|sliding_window|patch_size": 8,
    r"(kv|q)_lora_rank|mamba_(d_state|chunk_size)": 16,
    r".*intermediate_size.*|.*ffn_(dim|hidden_size)|d_?ff|[dn]_inner": 40,
    r"(pooler_|true_)?hidden_size|d_model|n_embd|dim|(word_)?emb\w*_(dim|size)": 32,
    r"(decoder_)?vocab_size(_per_layer_input)?": WORDS,
    r"max_position_embeddings|n_positions|max_seq_len": 64,
    r"image_size": PIXELS,
}


def all_cases():
    """Pairs of a head and a model type. No model's code is imported for it."""
    return [
        (head, model_type)
        for head, table in HEADS.items()
        for model_type in getattr(modeling_auto, f"MODEL_FOR_{table}_MAPPING_NAMES")
    ]


def auto_class(head):
    return getattr(transformers, f"AutoModelFor{head}")


def small_model(head, model_type):
    """Raises if the settings above do not make a small model of this type."""
    config = _shrunk(transformers.AutoConfig.for_model(model_type), head)
    with torch.device("meta"):
        size = auto_class(head).from_config(config).num_parameters()
    if size > MOST_PARAMETERS:
        raise ValueError(f"it still has {size:,} parameters")
    torch.manual_seed(0)
    return auto_class(head).from_config(config)


def without_dropout(model):
    """For rates that the configuration does not hold."""
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    return model


def batch_for(head, step):
    generator = torch.Generator().manual_seed(step)
    classes = torch.tensor([0, 1, 1, 0])
    if head == "ImageClassification":
        pixels = torch.randn(4, 3, PIXELS, PIXELS, generator=generator)
        return {"pixel_values": pixels, "labels": classes}
    lengths = torch.tensor([7, 12, 4, 10]) + step
    mask = torch.arange(lengths.max()) < lengths[:, None]
    ids = torch.randint(END + 1, WORDS, mask.shape, generator=generator).masked_fill(~mask, PAD)
    ids[torch.arange(4), lengths - 1] = END
    text = {"input_ids": ids, "attention_mask": mask.long()}
    if head == "MultipleChoice":
        choices = {key: torch.stack([rows, rows.roll(1, 0)], 1) for key, rows in text.items()}
        return choices | {"labels": classes}
    if head == "SequenceClassification":
        return text | {"labels": classes}
    if head == "QuestionAnswering":
        return text | {"start_positions": classes + 1, "end_positions": lengths - 2}
    if head == "TokenClassification":
        return text | {"labels": (ids % 2).masked_fill(~mask, -100)}
    return text | {"labels": ids.masked_fill(~mask, -100)}


def _shrunk(config, head):
    settings = {}
    for name, value in config.to_dict().items():
        inner = getattr(config, name, None)
        if isinstance(inner, transformers.PreTrainedConfig):
            settings[name] = _shrunk(inner, head).to_dict()
        elif isinstance(value, float) and re.search("drop|jitter", name):
            settings[name] = 0.0
        elif name == "hidden_sizes" and isinstance(value, list | tuple):
            settings[name] = [max(8, width // 64 * 8) for width in value]
        elif name == "depths" and isinstance(value, list | tuple):
            settings[name] = [min(depth, 2) for depth in value]
        elif type(value) is int or (value is None and name.endswith(("_id", "_value_heads"))):
            sizes = [size for pattern, size in SIZES.items() if re.fullmatch(pattern, name)]
            if sizes:
                settings[name] = sizes[0]
    if head == "CausalLM" and getattr(config, "is_decoder", True) is False:
        settings["is_decoder"] = True
    if getattr(config, "is_encoder_decoder", False):
        settings["decoder_start_token_id"] = START
    return type(config)(**settings)
