"""Keep the ranks in step over set-up, output and results."""

import base64
from collections.abc import Iterator, Mapping

import numpy as np

import hvtrain
from hvtrain.uniter.config.options import Runtime

_CHUNK_BYTES = 2**24


def join_job(options: Runtime) -> "hvtrain.Job":
    if options.pipeline_executor == "process":  # one rank for each stage
        return hvtrain.init(stages=options.pipeline_stages)
    return hvtrain.init(stages=1)


def collect(job: "hvtrain.Job", vectors: Mapping[str, np.ndarray]) -> list[dict[str, np.ndarray]]:
    """Bring each replica's vectors to rank 0, a chunk at a time; the others keep nothing."""
    by_replica: list[dict[str, np.ndarray]] = [{} for _ in range(job.replicas)]
    chunks = _chunks(vectors)
    # A rank that has run out sends empty chunks, so that all make the same number of calls.
    while any(gathered := job.gather(next(chunks, []))):
        if job.rank != 0:
            continue
        for rank, chunk in enumerate(gathered):
            for key, dtype, data in chunk:
                replica = job.mesh.place_of(rank).replica
                by_replica[replica][key] = np.frombuffer(base64.b64decode(data), dtype)
    return by_replica


def _chunks(vectors: Mapping[str, np.ndarray]) -> Iterator[list[tuple[str, str, str]]]:
    chunk = []
    size = 0
    for key, vector in vectors.items():
        chunk.append((key, vector.dtype.str, base64.b64encode(vector.tobytes()).decode()))
        size += len(key) + vector.nbytes
        if size >= _CHUNK_BYTES:
            yield chunk
            chunk = []
            size = 0
    yield chunk
