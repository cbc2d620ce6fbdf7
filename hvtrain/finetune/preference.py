"""Direct preference optimisation, as a module that one GPU could run as it is."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from hvtrain.pipeline.label_counts import IGNORED


class Preference(nn.Module):
    """The policy, and the model that it began as. With LoRA, that is the policy without it."""

    def __init__(self, policy: Any, beta: float) -> None:
        super().__init__()
        self.beta = beta
        self.reference = None
        if not hasattr(policy, "disable_adapter"):
            self.reference = copy.deepcopy(policy).requires_grad_(False)
        self.policy = policy

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, answer_mask: Tensor
    ) -> dict[str, Tensor]:
        """Each argument is [pairs, 2, length], so that a cut of the batch parts no pair.

        The chosen answer comes first. Beside the loss are each answer's two log-likelihoods.
        """
        rows = [tensor.flatten(0, 1) for tensor in (input_ids, attention_mask, answer_mask)]
        with torch.no_grad():
            if self.reference is None:
                with self.policy.disable_adapter():
                    before = _log_likelihoods(self.policy, *rows)
            else:
                before = _log_likelihoods(self.reference, *rows)
        after = _log_likelihoods(self.policy, *rows)
        # Not their difference, which at first is rounding alone, and so could not be proved.
        output = {"before": before.view(-1, 2), "after": after.view(-1, 2)}
        loss = -nn.functional.logsigmoid(margins_of(output, self.beta)).mean()
        return {"loss": loss} | {name: value.detach() for name, value in output.items()}

    def generate(self, *args: Any, **options: Any) -> Any:
        return self.policy.generate(*args, **options)


def margins_of(output: dict[str, Tensor], beta: float) -> Tensor:
    """A pair's is positive if the policy has moved towards its chosen answer."""
    gains = output["after"] - output["before"]
    return beta * (gains[:, 0] - gains[:, 1])


def _log_likelihoods(
    model: nn.Module, input_ids: Tensor, attention_mask: Tensor, answer_mask: Tensor
) -> Tensor:
    """Of each row's answer. By `cross_entropy`, for which a Pipeline needs no whole logits."""
    logits = model(input_ids=input_ids, attention_mask=attention_mask, use_cache=False).logits
    labels = input_ids.masked_fill(answer_mask == 0, IGNORED)
    following = nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORED)
    losses = nn.functional.cross_entropy(
        logits.float().flatten(0, 1), following.flatten(), reduction="none"
    )
    return -losses.view_as(following).sum(1)


def sample_pairs(length: int) -> dict[str, Tensor]:
    """Made-up inputs of a `Preference`."""
    names = ("input_ids", "attention_mask", "answer_mask")
    return {name: torch.ones(1, 2, length, dtype=torch.long) for name in names}


def switch_dropout_off(model: nn.Module) -> None:
    """Its noise would pass for a difference between the policy and the reference."""
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        for name, value in list(vars(module).items()):
            if name.endswith(("dropout", "layerdrop")) and isinstance(value, float):
                setattr(module, name, 0.0)
