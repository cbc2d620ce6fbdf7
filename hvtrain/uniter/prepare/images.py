"""Check folders of .npz region features, and write their database."""

import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from hvtrain.errors import InputError
from hvtrain.files import refuse_misnamed, squash
from hvtrain.uniter.data.image_db import MAX_IMAGE_BYTES, RegionRule
from hvtrain.uniter.data.writers import write_image_db

Arrays = dict[str, np.ndarray]
_DIMENSIONS = {"features": 2, "norm_bb": 2, "conf": 1, "soft_labels": 2}
_PROBABILITIES = {  # and their other names
    "conf": "(obj|objects?|det|detection|b?box|cls|max)?conf(idence)?s?|(det|obj|b?box)?scores?",
    "soft_labels": "(cls|class|obj|objects?|label)?prob(s|abilities)?|(cls|class)scores",
}
_ROUNDING = 1e-3
_BOX_SLACK = 0.5  # detectors overshoot the edge a little; pixel coordinates do so by far more


def build_image_db(folder: Path, sources: Sequence[Path], rule: RegionRule) -> list[str]:
    """Returns a summary, in lines."""
    _check_rule(rule)
    files = _list_files(sources)
    first = next(iter(files.values()))
    expected = _layout(_read(first, rule))

    def images() -> Iterator[tuple[str, Arrays]]:
        for key, path in files.items():
            arrays = _read(path, rule)
            if _layout(arrays) != expected:
                raise InputError(
                    f"{path} has {_layout(arrays)}, but {first} has {expected}. One database "
                    "takes the output of one detector."
                )
            if "conf" in arrays and not rule.is_fixed:  # a threshold keeps the leading rows
                order = np.argsort(-arrays["conf"].astype(np.float64), kind="stable")
                arrays = {name: array[order] for name, array in arrays.items()}
            yield key, arrays

    write_image_db(folder, images(), rule)
    return [f"wrote {len(files):,} images to {folder / rule.subfolder()}, each with {expected}"]


def _check_rule(rule: RegionRule) -> None:
    if not (rule.is_fixed or 0 <= rule.conf_th <= 1):
        raise InputError(f"--conf_th {rule.conf_th} must be from 0 to 1, or -1 for --num_bb.")
    if not rule.is_fixed and rule.min_bb > rule.max_bb:
        raise InputError(f"--min_bb {rule.min_bb} is over --max_bb {rule.max_bb}. Lower it.")


def _list_files(sources: Sequence[Path]) -> dict[str, Path]:
    files: dict[str, Path] = {}
    for source in sources:
        try:
            # Archives made on macOS put a hidden "._" file beside each real one.
            visible = sorted(path for path in source.iterdir() if not path.name.startswith("."))
        except OSError as error:
            raise InputError(f"Cannot list {source}: {error.strerror}. Name a folder.") from None
        if not (found := [path for path in visible if path.suffix.lower() == ".npz"]):
            raise InputError(f"{source} holds no .npz file. Name the folders that hold them.")
        for path in found:
            if not path.name.isprintable():
                raise InputError(f"The name {str(path)!r} is not printable UTF-8. Rename the file.")
            if (other := files.setdefault(f"{path.stem}.npz", path)) is not path:
                raise InputError(f"{path} and {other} would share one key. Rename one.")
    return files


def _read(path: Path, rule: RegionRule) -> Arrays:
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_IMAGE_BYTES:
                raise ValueError(f"over the limit of {MAX_IMAGE_BYTES:,} bytes for one image")
            present = [name.removesuffix(".npy") for name in archive.namelist()]
            spelt = {squash(name): name for name in present}
            arrays = {}
            for name in _DIMENSIONS:
                own = name if name in present else spelt.get(squash(name))
                if own:
                    member = archive.open(f"{own}.npy")
                    arrays[name] = np.lib.format.read_array(member, allow_pickle=False)
    except (
        OSError,
        ValueError,
        KeyError,
        EOFError,
        MemoryError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise InputError(
            f"Cannot read {path} ({error}). Save plain numeric arrays with numpy.savez."
        ) from None
    if not {"features", "norm_bb"} <= arrays.keys():
        raise InputError(f"{path} must hold features and norm_bb, but holds {present!r:.200}.")
    _check_shapes(path, arrays)
    checked = list(_PROBABILITIES)
    if rule.is_fixed:  # a fixed count needs no conf
        checked.remove("conf")
    for name in checked:
        if name not in arrays:
            refuse_misnamed(path, name, present, _PROBABILITIES[name])
        elif (low := arrays[name].min()) < 0 or arrays[name].max() > 1 + _ROUNDING:
            raise InputError(
                f"{path}: {name} has values from {low:g} to {arrays[name].max():g}. They must be "
                "from 0 to 1: divide percentages by 100, and turn logits into probabilities."
            )
    return arrays | {"norm_bb": _full_boxes(path, arrays["norm_bb"])}


def _check_shapes(path: Path, arrays: Arrays) -> None:
    for name, array in arrays.items():
        is_numeric = array.dtype.kind in "fiu" and array.ndim == _DIMENSIONS[name] and array.size
        if not is_numeric or len(array) != len(arrays["features"]):
            raise InputError(
                f"{path}: {name} is {array.dtype} of shape {array.shape}. It must be numbers in "
                f"{_DIMENSIONS[name]} dimension(s), with a row for each of one or more regions."
            )


def _full_boxes(path: Path, boxes: np.ndarray) -> np.ndarray:
    if boxes.shape[1] in (4, 6):
        sizes = boxes[:, 2:4].astype(np.float32) - boxes[:, :2]
        if (np.abs(boxes - 0.5) <= 0.5 + _BOX_SLACK).all() and (sizes >= 0).all():
            if boxes.shape[1] == 6:
                return boxes
            return np.hstack([boxes, sizes])
    raise InputError(
        f"{path}: norm_bb has shape {boxes.shape} and values from {boxes.min():g} to "
        f"{boxes.max():g}. Each row must be x1, y1, x2, y2, and may go on with width and height, "
        "all as fractions of the image's size."
    )


def _layout(arrays: Arrays) -> str:
    parts = []
    for name, array in arrays.items():
        if array.ndim > 1:
            parts.append(f"{name} ({array.shape[-1]})")
        else:
            parts.append(name)
    return ", ".join(parts)
