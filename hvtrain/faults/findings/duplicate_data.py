"""Replicas that read the same batches, or draw the same random numbers."""

from collections import defaultdict, deque
from zlib import crc32

from hvtrain.faults.check import Finding, Numbers
from hvtrain.faults.record import Record
from hvtrain.report import Report, make_report, name_ranks
from hvtrain.trace.weights import PRIME, fingerprint_samples
from hvtrain.tree import flatten

PERIOD = 15
SAMPLED = (0, 4, 11)  # unevenly, or a short epoch would show the same batch each time
SAMPLES = len(SAMPLED)  # in a row, which must be equal
_MOST_TENSORS = 8
_KINDS = (
    (
        "read identical batches, so all but one of them add nothing",
        "Give each replica its own share of the data: job.loader(dataset, batch_size), or in a "
        "loop of your own a DistributedSampler.",
    ),
    (
        "share one random state, so they draw the same dropout masks",
        "Once the model is built, seed each rank differently: torch.manual_seed(seed + rank).",
    ),
)


class DuplicateData(Finding):
    kinds = ("duplicate-data",)
    fields = "qq"

    def __init__(self) -> None:
        self._samples: deque[list[Numbers]] = deque(maxlen=SAMPLES)
        self._reported: set[int] = set()

    def probe(self, record: Record) -> None:
        self._is_sample = record.mesh.replicas > 1 and record.step % PERIOD in SAMPLED
        self._prints = []
        self._state = b""
        is_first = record.mesh.own_replica.place == 0
        if self._is_sample and not record.closing and is_first:
            tensors = flatten(record.first_batch)[0]
            tensors = tensors[: _MOST_TENSORS - 1] + tensors[_MOST_TENSORS - 1 :][-1:]
            self._prints = fingerprint_samples(tensors, record.devices[0], record.readout)
            self._state = record.randomness

    def summarise(self, record: Record) -> Numbers:
        return sum(self._prints) % PRIME, crc32(self._state)

    def diagnose(self, record: Record, summaries: list[Numbers]) -> Report | None:
        if not self._is_sample:
            return None
        self._samples.append(summaries)
        for kind, (what, advice) in enumerate(_KINDS):
            alike = defaultdict(list)
            for rank, samples in enumerate(zip(*self._samples, strict=True)):
                alike[tuple(sample[kind] for sample in samples)].append(rank)
            for values, ranks in alike.items():
                varies = len(values) == SAMPLES and all(values) and len(set(values)) > 1
                if varies and len(ranks) > 1 and kind not in self._reported:
                    self._reported.add(kind)
                    return make_report(
                        "duplicate-data",
                        f"in {SAMPLES} sampled steps out of {SAMPLES}, {name_ranks(ranks)} {what}.",
                        advice,
                        step=record.step,
                        ranks=ranks,
                        phase=("input", "forward")[kind],
                    )
        return None


CHECK = DuplicateData
