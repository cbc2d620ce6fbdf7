"""The rank that proves asks the others of its replica for weights, and for passes of the pipeline.

Weights go from their holder straight to that rank, through host memory, a few megabytes at a time.
"""

import json
import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hvtrain.bits import DTYPE_NAMES, DTYPES, as_flat, as_words
from hvtrain.comm.backends.base import Wire
from hvtrain.devices.base import Device
from hvtrain.devices.choose import HOST
from hvtrain.errors import InputError
from hvtrain.pipeline.channels.plain import Reader, Writer, dump, load
from hvtrain.pipeline.split_model import SplitModel
from hvtrain.tree import map_tensors
from hvtrain.weights.cut import Cut
from hvtrain.weights.slots import weights_of

Place = tuple[nn.Module, str]  # where a module keeps a parameter or a buffer

_TAG = 32_000  # above those of the channels, and within what every MPI allows
_REQUEST_BYTES = 1024
_CHUNK_BYTES = 2**23
_KEPT_BYTES = 2**15  # of a vector, such as a bias, which costs less to keep than to ask for again


class _Offer(NamedTuple):
    rank: int
    number: int
    dtype: torch.dtype
    shape: list[int]


class Lending:
    """All ranks of a replica make one together. Then the prover asks, and the others `serve`."""

    def __init__(self, model: SplitModel, modules: dict[nn.Module, str]) -> None:
        mesh = model.mesh
        layout = model.layout
        self._model = model
        self._progress = mesh.progress
        self.row = mesh.own_replica
        self.prover = layout.rank_of(layout.stages - 1, self.row.ranks[0])
        self.is_prover = mesh.rank == self.prover
        peers = [rank for rank in self.row.ranks if rank != mesh.rank]
        self._wires: dict[int, Wire] = {rank: mesh.backend.wire(rank, _TAG) for rank in peers}
        # By name, since ranks may have registered their buffers in different orders.
        self._names: dict[Place, str] = {}
        self._held: list[Tensor] = []
        self._cuts: dict[Place, Cut] = {}
        offers = []
        for module, prefix in modules.items():
            for key, tensor in weights_of(module).items():
                name = self._names[module, key] = f"{prefix}.{key}"
                if tensor in model.slices.cuts:
                    self._cuts[module, key] = model.slices.cuts[tensor]
                if not tensor.is_meta and (tensor in model.slices.cuts or not self.is_prover):
                    self._held.append(tensor)
                    offers.append([name, DTYPE_NAMES[tensor.dtype], tensor.shape])
        self._offers: dict[tuple[str, int], _Offer] = {}  # by name and tensor rank
        self._kept: dict[Place, Tensor] = {}
        # The prover has no value of another rank's weights, and so must be told whom to ask.
        for rank, own in zip(self.row.ranks, self.row.gather(offers), strict=True):
            for number, (name, dtype, shape) in enumerate(own):
                offer = _Offer(rank, number, DTYPES[dtype], shape)
                self._offers.setdefault((name, mesh.place_of(rank).tensor_rank), offer)

    def fetch(self, place: Place, device: Device) -> Tensor:
        """A weight that another rank holds, or that several hold slices of, on `device`."""
        if place in self._kept:
            return self._kept[place].clone()  # a model may edit what it is given
        offer = self._offer_of(place, 0)
        if place in self._cuts:
            cut = self._cuts[place]
            shape = cut.whole_shape(offer.shape)
            weight = torch.empty(shape, dtype=offer.dtype, device=device.torch_device)
            for tensor_rank in range(cut.ranks):
                piece = self._fetch(self._offer_of(place, tensor_rank), device)
                cut.put(piece, weight, tensor_rank)
        else:
            weight = self._fetch(offer, device)
        if weight.dim() <= 1 and weight.nbytes <= _KEPT_BYTES:
            self._kept[place] = weight.clone()
        return weight

    def fetch_rows(self, place: Place, rows: Tensor) -> Tensor:
        """Some rows of such a table, on the host. `rows` are distinct, and in order."""
        cut = self._cuts.get(place)
        if cut is None:
            return self._fetch_rows(self._offer_of(place, 0), rows)
        if cut.dim or len(cut.parts) > 1:
            return self.fetch(place, HOST)[rows]
        found = []
        for tensor_rank in range(cut.ranks):
            [span] = cut.spans(tensor_rank)
            own = rows[(rows >= span.start) & (rows < span.stop)] - span.start
            found.append(self._fetch_rows(self._offer_of(place, tensor_rank), own))
        return torch.cat(found)

    def _offer_of(self, place: Place, tensor_rank: int) -> _Offer:
        offer = self._offers.get((self._names[place], tensor_rank))
        if offer is None:
            raise LookupError(f"no rank holds '{self._names[place].lstrip('.')}'")
        return offer

    def _fetch(self, offer: _Offer, device: Device) -> Tensor:
        if offer.rank == self.prover:
            return self._held[offer.number].detach()
        size = math.prod(offer.shape) * offer.dtype.itemsize
        # Memory is taken before the request, which cannot be withdrawn if there is none.
        weight = torch.empty(offer.shape, dtype=offer.dtype, device=device.torch_device)
        data = as_words(as_flat(weight), 1)
        staging = None
        if not weight.is_cpu:
            staging = device.host_buffer(min(size, _CHUNK_BYTES))
        self._ask(offer.rank, ["weight", offer.number])
        for start in range(0, size, _CHUNK_BYTES):
            chunk = data[start : start + _CHUNK_BYTES]
            if staging is None:
                self._receive(offer.rank, chunk)
            else:
                self._receive(offer.rank, staging[: len(chunk)])
                chunk.copy_(staging[: len(chunk)])  # it blocks, so the buffer can be used again
        return weight

    def _fetch_rows(self, offer: _Offer, rows: Tensor) -> Tensor:
        if offer.rank == self.prover:
            table = self._held[offer.number].detach()
            return table[rows.to(table.device)].cpu()
        width = offer.shape[1] * offer.dtype.itemsize
        size = offer.shape[0] * width
        found = torch.empty(len(rows), width, dtype=torch.uint8, device="cpu")
        # A chunk may end within a row, whose beginning then waits here for the next chunk.
        window = torch.empty(width + _CHUNK_BYTES, dtype=torch.uint8, device="cpu")
        self._ask(offer.rank, ["weight", offer.number])
        for start in range(0, size, _CHUNK_BYTES):
            first, waiting = divmod(start, width)
            end = waiting + min(_CHUNK_BYTES, size - start)
            self._receive(offer.rank, window[waiting:end])
            complete = window[: end // width * width].view(-1, width)
            is_here = (rows >= first) & (rows < first + len(complete))
            found[is_here] = complete[rows[is_here] - first]
            window[: end % width] = window[complete.numel() : end].clone()
        return found.view(offer.dtype)

    def fetch_value(self, rank: int, request: Any) -> Any:
        """What that rank's `look_up` gives for `request`. LookupError if it cannot be sent."""
        self._ask(rank, ["value", request])
        size = torch.empty(1, dtype=torch.int64, device="cpu")
        self._receive(rank, size.view(torch.uint8))
        if not size:
            raise LookupError(request)
        data = torch.empty(int(size), dtype=torch.uint8, device="cpu")
        self._receive(rank, data)
        plain, blobs = load(data.numpy().data)
        return Reader(blobs).read(plain)

    def ask_all(self, request: Any) -> None:
        """The others pass `request` to their `answer`. None ends their `serve`."""
        for rank in self._wires:
            self._ask(rank, ["answer", request])

    def serve(self, answer: Callable[[Any], object], look_up: Callable[[Any], Any]) -> None:
        while True:
            message = torch.empty(_REQUEST_BYTES, dtype=torch.uint8, device="cpu")
            self._receive(self.prover, message)
            what, request = json.loads(message.numpy().tobytes())
            if what == "weight":
                self._lend(self._held[request])
            elif what == "value":
                self._lend_value(look_up(request))
            elif request is None:
                return
            else:
                answer(request)

    def _lend(self, weight: Tensor) -> None:
        data = as_words(as_flat(weight.detach().to_dense()), 1)
        for start in range(0, len(data), _CHUNK_BYTES):
            self._send(self.prover, data[start : start + _CHUNK_BYTES].cpu())

    def _lend_value(self, value: Any) -> None:
        writer = Writer()
        data = b""
        with suppress(InputError):  # it is not data, and the prover is told so by an empty reply
            plain = writer.write(map_tensors(lambda tensor: tensor.detach().cpu(), value))
            data = dump(plain, b"".join(writer.blobs))
        self._send(self.prover, torch.tensor([len(data)], device="cpu").view(torch.uint8))
        if data:
            self._send(self.prover, torch.frombuffer(bytearray(data), dtype=torch.uint8))

    def _ask(self, rank: int, request: Any) -> None:
        text = json.dumps(request).encode().ljust(_REQUEST_BYTES)
        self._send(rank, torch.frombuffer(bytearray(text), dtype=torch.uint8))

    def _send(self, rank: int, data: Tensor) -> None:
        with self._progress.waiting("send", (rank,)):
            self._wires[rank].send(data)
            self._wires[rank].flush()  # so that no more than one chunk is held

    def _receive(self, rank: int, into: Tensor) -> None:
        with self._progress.waiting("receive", (rank,)):
            self._wires[rank].receive(into)()


def modules_of(model: SplitModel) -> dict[nn.Module, str]:
    """With their names. They include what `pipeline_layers()` has made, on any rank."""
    names = {module: name for name, module in model.model.named_modules()}
    for index, layer in enumerate(layers_of(model)):
        for name, module in layer.named_modules(prefix=f"<layer {index}>"):
            names.setdefault(module, name)
    return names


def layers_of(model: SplitModel) -> list[nn.Module]:
    """Empty unless the model is split as a sequence of layers."""
    return [layer for stage in model.placement.partition.layers or () for layer in stage]
