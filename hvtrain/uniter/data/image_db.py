"""An image database: for each image, the features and boxes of its regions."""

import io
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import msgpack
import numpy as np

from hvtrain.errors import InputError
from hvtrain.files import read_json
from hvtrain.uniter.data.store import open_store, require_folder

MAX_IMAGE_BYTES = 2**28


@dataclass(frozen=True)
class RegionRule:
    """Which regions of an image are used. The fields are the config keys of the same names."""

    conf_th: float = 0.2
    max_bb: int = 100
    min_bb: int = 10
    num_bb: int = 36
    compressed_db: bool = False

    @property
    def is_fixed(self) -> bool:
        return self.conf_th == -1

    @property
    def counts_file(self) -> str:
        return f"nbb_{self._thresholds}.json"

    @property
    def _thresholds(self) -> str:
        return f"th{self.conf_th}_max{self.max_bb}_min{self.min_bb}"

    def subfolder(self, has_counts: bool = True) -> str:
        if self.is_fixed:
            name = f"feat_numbb{self.num_bb}"
        elif has_counts:
            name = f"feat_{self._thresholds}"
        else:
            name = "all"
        if self.compressed_db:
            name += "_compressed"
        return name

    def count(self, confidences: np.ndarray) -> int:
        confident = int((confidences > self.conf_th).sum())
        return min(self.max_bb, max(self.min_bb, confident))

    def for_ground_truth(self) -> "RegionRule":
        return RegionRule(conf_th=-1, num_bb=100, compressed_db=self.compressed_db)


class Regions(NamedTuple):
    features: np.ndarray  # as stored, usually float16: widening is left to the device
    boxes: np.ndarray  # x1, y1, x2, y2, width, height, area
    soft_labels: np.ndarray | None = None
    images: Sequence[str] = ()  # for each region, its image and database in words

    def nonfinite(self) -> list[str]:
        """The image of each region that holds a NaN or an infinity."""
        arrays = [a for a in (self.features, self.boxes, self.soft_labels) if a is not None]
        return list(compress(self.images, ~np.isfinite(np.hstack(arrays)).all(1)))


def join_regions(parts: Sequence[Regions]) -> Regions:
    labels = [part.soft_labels for part in parts if part.soft_labels is not None]
    return Regions(
        np.concatenate([part.features for part in parts]),
        np.concatenate([part.boxes for part in parts]),
        np.concatenate(labels) if labels else None,
        [image for part in parts for image in part.images],
    )


class ImageDb:
    def __init__(self, folder: Path, rule: RegionRule) -> None:
        require_folder(folder)
        self.folder = folder
        self._rule = rule
        self._has_counts = not rule.is_fixed and (folder / rule.counts_file).exists()
        self._counts: dict[str, int] = {}
        subfolder = folder / rule.subfolder(self._has_counts)
        if not subfolder.is_dir():
            present = ", ".join(sorted(path.name for path in folder.iterdir())[:12]) or "nothing"
            wanted = rule.subfolder()
            if not rule.is_fixed:
                wanted += f" with {rule.counts_file}"
            raise InputError(
                f"{folder} has no {wanted}; it holds: {present}. Set conf_th, max_bb, min_bb, "
                "num_bb and compressed_db to match."
            )
        self._store = open_store(subfolder)
        if self._has_counts:
            self._counts = read_json(folder / rule.counts_file)
            if not all(type(count) is int and count > 0 for count in self._counts.values()):
                raise InputError(f"{folder / rule.counts_file} must map images to counts above 0.")

    def missing(self, keys: Sequence[str]) -> list[str]:
        missing = set(self._store.missing(keys))
        if self._has_counts:
            missing.update(key for key in keys if key not in self._counts)
        return sorted(missing)

    def count(self, key: str) -> int:
        """How many leading regions are used, at most."""
        if self._rule.is_fixed:
            return self._rule.num_bb
        if key not in self._counts:
            self._counts[key] = self._rule.count(self._arrays(key, ["conf"])[0])
        return self._counts[key]

    def regions(self, key: str, with_labels: bool = False) -> Regions:
        names = ["features", "norm_bb"]
        if with_labels:
            names.append("soft_labels")
        count = self.count(key)
        features, corners, *labels = (array[:count] for array in self._arrays(key, names))
        if features.ndim != 2 or corners.shape != (len(features), 6) or not len(features):
            shapes = ValueError(f"features {features.shape} with norm_bb {corners.shape}")
            raise self._store.damaged(key, shapes)
        boxes = np.empty((len(corners), 7), np.float32)
        boxes[:, :6] = corners
        boxes[:, 6] = boxes[:, 4] * boxes[:, 5]
        images = [f"image {key!r} of {self.folder}"] * len(boxes)
        return Regions(features, boxes, labels[0] if labels else None, images)

    def _arrays(self, key: str, names: list[str]) -> list[np.ndarray]:
        value = self._store.read(key)
        try:
            if self._rule.compressed_db:
                return _from_npz(value, names)
            return _from_msgpack(value, names)
        except KeyError as error:
            raise InputError(
                f"Image {key!r} in {self.folder} lacks an array that this task reads: {error}."
            ) from None
        except (ValueError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise self._store.damaged(key, error) from None


def _from_npz(value: bytes, names: list[str]) -> list[np.ndarray]:
    with np.load(io.BytesIO(value), allow_pickle=False) as archive:
        if sum(member.file_size for member in archive.zip.infolist()) > MAX_IMAGE_BYTES:
            raise ValueError(f"over the limit of {MAX_IMAGE_BYTES:,} bytes for one image")
        return [archive[name] for name in names]


def _from_msgpack(value: bytes, names: list[str]) -> list[np.ndarray]:
    # Raw, because old writers did not tell text from bytes.
    fields: dict[bytes, Any] = msgpack.unpackb(value, raw=True)
    arrays = (fields[name.encode()] for name in names)
    return [np.frombuffer(a[b"data"], np.dtype(a[b"type"])).reshape(a[b"shape"]) for a in arrays]
