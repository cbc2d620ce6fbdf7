"""Tokens and regions, embedded and interleaved into one packed sequence."""

from typing import Any

import torch
from torch import Tensor, nn

from hvtrain.uniter.config.architecture import Architecture
from hvtrain.uniter.model.encoder import Encoding, layer_norm

BOX_FEATURES = 7


class TextEmbeddings(nn.Module):
    def __init__(self, sizes: Architecture, dropout: float) -> None:
        super().__init__()
        width = sizes.hidden_size
        self.word_embeddings = nn.Embedding(sizes.vocab_size, width, padding_idx=0)
        self.position_embeddings = nn.Embedding(sizes.max_position_embeddings, width)
        self.token_type_embeddings = nn.Embedding(sizes.type_vocab_size, width)
        self.LayerNorm = layer_norm(width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, tokens: Tensor, positions: Tensor, types: Tensor) -> Tensor:
        placed = self.word_embeddings(tokens) + self.position_embeddings(positions)
        return self.dropout(self.LayerNorm(placed + self.token_type_embeddings(types)))


class RegionEmbeddings(nn.Module):
    def __init__(self, sizes: Architecture, dropout: float) -> None:
        super().__init__()
        width = sizes.hidden_size
        self.img_linear = nn.Linear(sizes.img_dim, width)
        self.img_layer_norm = layer_norm(width)
        self.pos_layer_norm = layer_norm(width)
        self.pos_linear = nn.Linear(BOX_FEATURES, width)
        self.mask_embedding = nn.Embedding(2, sizes.img_dim)
        self.LayerNorm = layer_norm(width)
        self.dropout = nn.Dropout(dropout)

    def forward(
        self, features: Tensor, boxes: Tensor, embedded_types: Tensor, masked: Tensor | None
    ) -> Tensor:
        dtype = self.img_linear.weight.dtype
        features = features.to(dtype)
        if masked is not None:
            # Row 0 stands for "not masked" and is never read.
            features = torch.where(masked[:, None], self.mask_embedding.weight[1], features)
        seen = self.img_layer_norm(self.img_linear(features))
        placed = self.pos_layer_norm(self.pos_linear(boxes.to(dtype)))
        return self.dropout(self.LayerNorm(seen + placed + embedded_types))


class JointEmbeddings(nn.Module):
    """The first layer of the pipeline. Its arguments are what `Packing.inputs` returns."""

    def __init__(self, text: TextEmbeddings, regions: RegionEmbeddings) -> None:
        super().__init__()
        self.text = text
        self.regions = regions

    def forward(
        self,
        input_ids: Tensor,
        position_ids: Tensor,
        txt_type_ids: Tensor,
        img_feat: Tensor,
        img_pos_feat: Tensor,
        img_type_ids: Tensor,
        order: Tensor,
        layout: dict[str, Any],
        img_masks: Tensor | None = None,
    ) -> Encoding:
        tokens = self.text(input_ids, position_ids, txt_type_ids)
        region_types = self.text.token_type_embeddings(img_type_ids)
        regions = self.regions(img_feat, img_pos_feat, region_types, img_masks)
        return torch.cat([tokens, regions]).index_select(0, order), layout
