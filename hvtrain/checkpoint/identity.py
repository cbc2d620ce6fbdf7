"""What tells one run from another, so that `fit` does not take a stranger's folder over."""

from typing import Any

import torch

from hvtrain.checkpoint.reader import Checkpoint
from hvtrain.errors import InputError, shared
from hvtrain.pipeline.split_model import SplitModel
from hvtrain.pipeline.starting_weights import is_chosen
from hvtrain.pipeline.whole_model import some

_ANOTHER_RUN = (
    "{folder} is of another run: {difference}. To start afresh, choose another output_dir, or move "
    "the `checkpoints` folder away. To go on all the same, call trainer.resume() before fit. If "
    "this is the same program, seed whatever it draws at random, before it does."
)


class Identity:
    """All ranks call its methods. `seed` is the Trainer's argument."""

    def __init__(self, model: SplitModel, seed: int | None) -> None:
        self._model = model
        self.torch_seed: int = model.mesh.world.gather(torch.initial_seed())[0]
        self._seeds = {
            "seed": seed,
            "torch.manual_seed": self.torch_seed if is_chosen(self.torch_seed) else None,
        }
        self.state: dict[str, Any] = {}

    def fix(self) -> None:
        """Only the first call counts: weights that are loaded later are the run's own doing."""
        if self.state:
            return
        start = self._model.starting_weights
        pretrained: dict[str, int] = {}
        loaded: dict[str, int] = {}
        own = [start.pretrained, start.loaded, start.seeded, start.random_state]
        answers = self._model.mesh.world.gather(own)
        for of_rank in answers:
            pretrained = of_rank[0] | pretrained
            loaded = of_rank[1] | loaded
        self.state = {"seeds": self._seeds, "pretrained": pretrained, "loaded": loaded}
        # Rank 0's, because other ranks may have seeds of their own.
        self.state |= {"seeded": answers[0][2], "random_state": answers[0][3]}

    def require_same(self, saved: Checkpoint, of_data: str | None) -> None:
        """`of_data` is how this rank's data differs from the saved run's, if it does."""
        self.fix()
        now = self.state
        then = saved.summary.get("identity")
        differences = self._model.mesh.world.gather(of_data and f"in its data, {of_data}")
        if then is not None:  # versions 1 and 2 have none
            differences = [_other_seed(then, now), _other_weights(then, now), *differences]
        if difference := next(filter(None, differences), None):
            raise shared(
                InputError(_ANOTHER_RUN.format(folder=saved.folder, difference=difference))
            )


def _other_seed(then: dict[str, Any], now: dict[str, Any]) -> str | None:
    for name, seed in now["seeds"].items():
        earlier = then["seeds"][name]
        if None not in (seed, earlier) and seed != earlier:
            return f"its {name} was {earlier}, and this program's is {seed}"
    return None


def _other_weights(then: dict[str, Any], now: dict[str, Any]) -> str | None:
    # For each kind, the share that may differ. A program may draw some of a pretrained model's
    # weights anew, and without a seed they differ in each launch.
    tolerances = {"loaded": 0.0, "pretrained": 0.0}
    if now["seeds"]["torch.manual_seed"] is None:
        tolerances["pretrained"] = 0.2
    if (
        then["random_state"] == now["random_state"]
        and then["seeded"].keys() == now["seeded"].keys()
    ):
        tolerances["seeded"] = 0.5
    for kind, tolerated in tolerances.items():
        names = then[kind].keys() | now[kind].keys()
        differing = sorted(name for name in names if then[kind].get(name) != now[kind].get(name))
        if len(differing) > tolerated * len(names):
            return f"it started from other weights, with {some('different', differing)}"
    return None
