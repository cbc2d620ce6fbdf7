"""The sizes of the network: the file that a config's `model_config` names."""

import logging
from itertools import product
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from hvtrain.config.schema import Count, Positive, Probability, Settings, require_apex
from hvtrain.files import read_settings, refuse_misnamed

logger = logging.getLogger(__name__)

Width = Annotated[Count, Field(le=2**16)]
BERT_CASED_VOCABULARY = 28996
_BUILT_IN: dict[str, dict[str, int]] = {
    "uniter-base": {},
    "uniter-large": {
        "hidden_size": 1024,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "intermediate_size": 4096,
    },
}
# What other libraries call the same things.
_OTHER_NAMES = {
    "vocab_size": "(n|num)(vocab|words|tokens?)|vocab",
    "hidden_size": "[dn](model|hidden|embe?d)|(model|hidden|emb(ed)?(ding)?)(dim|size)|dim|width",
    "num_hidden_layers": "(n|num)?(hidden|enc|encoder|transformer)?(layers?|blocks)|depth",
    "num_attention_heads": "(n|num)?(encoder)?(attention|attn)?heads?",
    "intermediate_size": "(d|n|dim|encoder)?(ffn?|feedforward|inner|mlp|intermediate)"
    "(hidden|embed)?(dim|size)?",
    "max_position_embeddings": "(n|max)(positions?|ctx|seq(uence)?len(gth)?)|contextlength",
    "type_vocab_size": "(n|num)(segments|tokentypes)",
    "hidden_act": "(hidden)?act(ivation)?(fn|function)?",
    "hidden_dropout_prob": "(hidden)?dropout(prob|rate)?|residpdrop",
    "attention_probs_dropout_prob": "(attention|attn)(dropout(prob|rate)?|pdrop)",
    "initializer_range": "init(std|range)",
}


class Architecture(Settings):
    vocab_size: Annotated[Count, Field(le=2**22)]
    hidden_size: Width = 768
    num_hidden_layers: Annotated[Count, Field(le=1024)] = 12
    num_attention_heads: Width = 12
    intermediate_size: Width = 3072
    max_position_embeddings: Width = 512
    type_vocab_size: Annotated[Width, Field(ge=2)] = 2
    hidden_act: Literal["gelu", "relu", "swish"] = "gelu"
    hidden_dropout_prob: Probability = 0.1
    attention_probs_dropout_prob: Probability = 0.1
    initializer_range: Positive = 0.02
    # Constants in the original; here they let other detectors' features in.
    img_dim: Width = 2048
    img_label_dim: Width = 1601
    # Left out of a run's record: the weights are the same, and must load where there is no apex.
    fused_layer_norm: bool = Field(False, exclude=True)

    @model_validator(mode="after")
    def _heads_divide_the_width(self) -> Self:
        if self.hidden_size % self.num_attention_heads:
            raise ValueError("hidden_size must be a multiple of num_attention_heads")
        return self

    @model_validator(mode="after")
    def _apex_is_there(self) -> Self:
        if self.fused_layer_norm:
            require_apex("fused_layer_norm", "FusedLayerNorm")
        return self


def load_architecture(location: str) -> Architecture:
    path = Path(location)
    name = path.name.removesuffix(".json")
    # The original's configs point into its own checkout, which need not be here.
    if name in _BUILT_IN and not path.exists():
        if location != name:
            logger.info("%s is not here, so the built-in %s is used", path, name)
        return Architecture.parse({"vocab_size": BERT_CASED_VOCABULARY, **_BUILT_IN[name]}, name)
    values = read_settings(path)
    known = Architecture.known_keys()
    # Typos last: ffn_hidden_size is not one of hidden_size.
    for typos, (key, field) in product([False, True], Architecture.model_fields.items()):
        # A BERT config has many keys that mean nothing here. One that repeats a size does no harm.
        used = values.get(key, field.default)
        differing = [
            other for other in values if other not in known and values[other] not in (used, None)
        ]
        refuse_misnamed(
            path, key, differing, _OTHER_NAMES.get(key, ""), typos and key not in values
        )
    return Architecture.parse({key: values[key] for key in known if key in values}, path)
