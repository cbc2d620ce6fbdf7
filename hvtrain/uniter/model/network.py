"""The backbone, and the whole model of a task as a chain of pipeline layers."""

from typing import Any

import torch
from torch import Tensor, nn

from hvtrain.amp.fused import fused_class
from hvtrain.uniter.config.architecture import Architecture
from hvtrain.uniter.model.embeddings import JointEmbeddings, RegionEmbeddings, TextEmbeddings
from hvtrain.uniter.model.encoder import ActivatedDense, EncoderLayer, Encoding, layer_norm


class Backbone(nn.Module):
    def __init__(self, sizes: Architecture, dropout: float) -> None:
        super().__init__()
        self.sizes = sizes
        self.embeddings = TextEmbeddings(sizes, dropout)
        self.img_embeddings = RegionEmbeddings(sizes, dropout)
        depth = sizes.num_hidden_layers
        self.layers = [EncoderLayer(sizes, dropout, n == depth - 1) for n in range(depth)]
        self.encoder = nn.ModuleDict({"layer": nn.ModuleList(self.layers)})
        self.pooler = ActivatedDense(sizes.hidden_size, sizes.hidden_size, torch.tanh)


class Head(nn.Module):
    """The last layer of the pipeline. Its sub-modules become the model's top-level ones.

    It holds the pooler even where a task has no use for it, so that some stage owns and saves it.
    """

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self.pooler = backbone.pooler


class PooledHead(Head):
    """Scores from the pooled first tokens of `rows` adjacent rows."""

    def __init__(self, backbone: Backbone, name: str, scorer: nn.Module, rows: int = 1) -> None:
        super().__init__(backbone)
        self.add_module(name, scorer)
        self._name = name
        self._width = rows * backbone.sizes.hidden_size

    def forward(self, encoding: Encoding) -> Tensor:
        first_tokens, _ = encoding
        return self.get_submodule(self._name)(self.pooler(first_tokens).view(-1, self._width))


def two_layer_scorer(
    inputs: int, hidden: int, outputs: int, activation: type[nn.Module] = nn.GELU
) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(inputs, hidden), activation(), layer_norm(hidden), nn.Linear(hidden, outputs)
    )


def _fuse_layer_norms(model: nn.Module) -> None:
    fused = fused_class("FusedLayerNorm")
    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            if type(child) is nn.LayerNorm:
                setattr(parent, name, fused(child.normalized_shape, eps=child.eps))


class UniterModel(nn.Module):
    def __init__(self, backbone: Backbone, head: Head) -> None:
        super().__init__()
        if backbone.sizes.fused_layer_norm:
            _fuse_layer_norms(nn.ModuleList([backbone, head]))
        self.uniter = backbone
        for name, module in head.named_children():
            if module is not backbone.pooler:
                self.add_module(name, module)
        embeddings = JointEmbeddings(backbone.embeddings, backbone.img_embeddings)
        # A plain list: registering the two wrappers would add names to the state dict.
        self._chain = [embeddings, *backbone.layers, head]
        for module in self.modules():
            if isinstance(module, nn.Linear | nn.Embedding):
                nn.init.normal_(module.weight, std=backbone.sizes.initializer_range)
            if isinstance(module, nn.Linear) and module.bias is not None:
                nn.init.zeros_(module.bias)

    def pipeline_layers(self) -> list[nn.Module]:
        return list(self._chain)

    def forward(self, **inputs: Any) -> Any:
        value = self._chain[0](**inputs)
        for layer in self._chain[1:]:
            value = layer(value)
        return value
