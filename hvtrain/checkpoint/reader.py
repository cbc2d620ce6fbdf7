"""A checkpoint on disk, of any version. Only the parts that are asked for are read."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from hvtrain.checkpoint.encoding import decode
from hvtrain.comm.grid import Grid, Place
from hvtrain.comm.mesh import Mesh
from hvtrain.errors import DamagedCheckpointError
from hvtrain.manifest import read_manifest, verify_files
from hvtrain.pipeline.whole_model import Safetensors

BY_NAME = ("optimizer", "buffers", "extras")  # the parts that are plain JSON objects


class Checkpoint:
    def __init__(self, folder: Path, summary: dict[str, Any], mesh: Mesh) -> None:
        self.folder = folder
        self.summary = summary
        self.grid = Grid(summary["replicas"], summary["stages"])
        self.replicas = self.grid.replicas
        # The ranks of the saved job that this replica and this rank take after.
        replica = mesh.here.replica % self.replicas
        self.row = self.grid.select(replica=replica)
        self.twin = self.grid.rank_at(Place(replica, min(mesh.here.stage, self.grid.stages - 1)))
        self.first_row = self.grid.select(replica=0)  # it alone describes the optimizer's state
        self.damaged: dict[str, str] = {}  # files of frozen weights, each with what is wrong
        self._ranks: dict[int, tuple[Any, Safetensors]] = {}

    def weights(self) -> Safetensors:
        return self._tensors("model/")

    def part(self, rank: int, key: str) -> Any:
        parts, tensors = self._open(rank)
        if key in BY_NAME:
            return {name: decode(value, tensors) for name, value in parts[key].items()}
        return decode(parts.get(key), tensors)

    def entries(self, rank: int, *keys: str) -> "_Entries | None":
        """A mapping within a part, if there is one. Its tensors are views of a file, to copy."""
        parts, tensors = self._open(rank)
        table = parts[keys[0]] if keys[0] in BY_NAME else _table(parts.get(keys[0]), tensors)
        for key in keys[1:]:
            table = table and _table(table.get(key), tensors)
        return None if table is None else _Entries(table, tensors)

    def _open(self, rank: int) -> tuple[Any, Safetensors]:
        if rank not in self._ranks:
            parts = json.loads((self.folder / f"rank-{rank}.json").read_bytes())
            self._ranks[rank] = parts, self._tensors(f"rank-{rank}.s", f"optimizer-{rank}.")
        return self._ranks[rank]

    def _tensors(self, *prefixes: str) -> Safetensors:
        names = [name for name in self.summary["files"] if name not in self.damaged]
        return Safetensors([self.folder / name for name in names if name.startswith(prefixes)])


def open_checkpoint(mesh: Mesh, folder: Path) -> Checkpoint:
    """All ranks call this. Every file is checked, each by one rank.

    A file of frozen weights may be damaged, because the program may still have them.
    """
    damaged = {}
    with mesh.world.together():
        summary = read_manifest(folder)
        for name, entry in list(summary["files"].items())[mesh.rank :: mesh.size]:
            try:
                verify_files(folder, [(name, entry)])
            except DamagedCheckpointError as error:
                if "fingerprint" not in entry:
                    raise
                damaged[name] = str(error)
    saved = Checkpoint(folder, summary, mesh)
    for found in mesh.world.gather(damaged):
        saved.damaged |= found
    return saved


def _table(encoded: Any, tensors: Mapping[str, Tensor]) -> dict[Any, Any] | None:
    match encoded:
        case {"dict": pairs} | {"OrderedDict": pairs}:
            return {decode(key, tensors): value for key, value in pairs}
    return None


class _Entries(Mapping[Any, Any]):
    def __init__(self, table: dict[Any, Any], tensors: Mapping[str, Tensor]) -> None:
        self._table = table
        self._tensors = tensors

    def __getitem__(self, key: Any) -> Any:
        return decode(self._table[key], self._tensors, copy=False)

    def __contains__(self, key: object) -> bool:
        return key in self._table

    def __iter__(self) -> Iterator[Any]:
        return iter(self._table)

    def __len__(self) -> int:
        return len(self._table)
