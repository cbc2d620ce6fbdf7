"""Recall at 1, 5 and 10. Ties count as if broken at random, so equal scores earn only chance."""

import numpy as np

_CUTOFFS = (1, 5, 10)


def recalls(scores: np.ndarray, is_right: np.ndarray) -> dict[int, float]:
    """Each row is a query. It is a hit if one of its right candidates is near the top."""
    better = []
    tied = []
    for row, right in zip(scores, is_right, strict=True):
        if right.any():
            best = row[right].max()
            wrong = row[~right]
            better.append((~(wrong <= best)).sum())  # written so that NaN never wins
            tied.append((wrong == best).sum() + 1)
    return {k: float(np.clip((k - np.array(better)) / tied, 0, 1).mean()) for k in _CUTOFFS}


def retrieval_metrics(scores: np.ndarray, true_images: np.ndarray) -> dict[str, float]:
    """`scores` is texts by images. `img_r*` finds a text's image, `txt_r*` an image's texts."""
    is_right = true_images[:, None] == np.arange(scores.shape[1])
    sides = {"img": recalls(scores, is_right), "txt": recalls(scores.T, is_right.T)}
    metrics: dict[str, float] = {}
    for side, found in sides.items():
        metrics |= {f"{side}_r{k}": value for k, value in found.items()}
        metrics[f"{side}_r_mean"] = sum(found.values()) / len(found)
    return metrics | {"r_mean": (metrics["img_r_mean"] + metrics["txt_r_mean"]) / 2}
