"""Write text and image databases that both hvtrain and the original UNITER can read."""

import io
import json
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import lmdb
import lz4.frame
import msgpack
import numpy as np

from hvtrain.errors import InputError
from hvtrain.files import write_json
from hvtrain.uniter.data.image_db import RegionRule
from hvtrain.uniter.data.text_db import FORMAT_VERSION, Vocabulary

_COMMIT_BYTES = 2**26
_FIRST_MAP_BYTES = 2**28


def write_text_db(
    folder: str | Path,
    records: Iterable[tuple[str, Mapping[str, Any]]],
    vocabulary: Vocabulary,
    tokenizer: str,
) -> None:
    """Each record has `input_ids`, `img_fname` and its task's own fields."""
    lengths: dict[str, int] = {}
    images_of: dict[str, Any] = {}
    texts_of: dict[str, list[str]] = {}

    def entries() -> Iterator[tuple[str, bytes]]:
        for text_id, record in records:
            lengths[text_id] = len(record["input_ids"])
            images = images_of[text_id] = record["img_fname"]
            if isinstance(images, str):
                images = [images]
            for image in images:
                texts_of.setdefault(image, []).append(text_id)
            yield text_id, lz4.frame.compress(msgpack.packb(record))

    with _new_folder(Path(folder)) as scratch:
        _write_lmdb(scratch, entries())
        write_json(scratch / "id2len.json", lengths)
        write_json(scratch / "txt2img.json", images_of)
        write_json(scratch / "img2txts.json", texts_of)
        names = dict.fromkeys(["bert", "tokenizer"], tokenizer)
        meta = {"hvtrain_format": FORMAT_VERSION, **names, **vocabulary.as_json()}
        write_json(scratch / "meta.json", meta, indent=2)


def write_image_db(
    folder: str | Path, images: Iterable[tuple[str, Mapping[str, np.ndarray]]], rule: RegionRule
) -> None:
    """Each image has `features` and `norm_bb`, and may have `conf` and `soft_labels`.

    Regions come most confident first. Without `conf`, all count as confident.
    """
    counts: dict[str, int] = {}

    def entries() -> Iterator[tuple[str, bytes]]:
        for key, arrays in images:
            present = len(arrays["features"])
            confidences = arrays.get("conf", np.full(present, np.inf))
            wanted = rule.num_bb if rule.is_fixed else rule.count(confidences)
            counts[key] = min(present, wanted)
            kept = {name: _as_half(key, name, a[: counts[key]]) for name, a in arrays.items()}
            if rule.compressed_db:
                yield key, _to_npz(kept)
            else:
                yield key, _to_msgpack(kept)
        yield "__keys__", json.dumps(list(counts)).encode()

    with _new_folder(Path(folder)) as scratch:
        _write_lmdb(scratch / rule.subfolder(), entries())
        write_json(scratch / "meta.json", {"hvtrain_format": FORMAT_VERSION})
        if not rule.is_fixed:
            write_json(scratch / rule.counts_file, counts)


def _as_half(key: str, name: str, array: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        half = array.astype("<f2")
    if not np.isfinite(half).all():
        raise InputError(f"{name} of image {key!r} has NaN or values beyond float16's ±65504.")
    return half


def _to_npz(arrays: Mapping[str, Any]) -> bytes:
    buffer = io.BytesIO()
    np.savez_compressed(buffer, **arrays)
    return buffer.getvalue()


def _to_msgpack(arrays: Mapping[str, np.ndarray]) -> bytes:
    described = {
        name: {b"nd": True, b"type": "<f2", b"kind": b"", b"shape": a.shape, b"data": a.tobytes()}
        for name, a in arrays.items()
    }
    return bytes(msgpack.packb(described))


@contextmanager
def _new_folder(folder: Path) -> Iterator[Path]:
    """An interrupted write must not leave something that looks like a database."""
    try:
        if folder.exists() and any(folder.iterdir()):
            raise InputError(f"{folder} is not empty. Choose a new folder for the database.")
        folder.parent.mkdir(parents=True, exist_ok=True)
        holder = Path(tempfile.mkdtemp(".partial", f".{folder.name}.", folder.parent))
        try:
            scratch = holder / "db"  # mkdtemp's own folder is private to its owner
            scratch.mkdir()
            yield scratch
            scratch.replace(folder)
        finally:
            shutil.rmtree(holder)
    except (OSError, lmdb.Error) as error:
        raise InputError(f"Cannot write the database {folder}: {error}.") from None


def _write_lmdb(folder: Path, entries: Iterable[tuple[str, bytes]]) -> None:
    with lmdb.open(str(folder), map_size=_FIRST_MAP_BYTES, lock=False, sync=False) as environment:
        pending: list[tuple[str, bytes]] = []
        size = 0
        for entry in entries:
            pending.append(entry)
            size += len(entry[1])
            if size >= _COMMIT_BYTES:
                _commit(environment, pending)
                pending = []
                size = 0
        _commit(environment, pending)
        environment.sync(True)


def _commit(environment: Any, entries: list[tuple[str, bytes]]) -> None:
    while True:
        try:
            with environment.begin(write=True) as transaction:
                for key, value in entries:
                    if not 0 < len(key.encode()) <= environment.max_key_size():
                        raise InputError(f"The id {key!r:.80} must be 1 to 511 bytes long.")
                    if not transaction.put(key.encode(), value, overwrite=False):
                        raise InputError(f"The id {key!r} occurs twice. Ids must be unique.")
            return
        except lmdb.MapFullError:
            environment.set_mapsize(2 * environment.info()["map_size"])
