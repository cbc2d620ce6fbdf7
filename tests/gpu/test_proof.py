"""The proof's ways round an obstacle, on cards."""

import pytest
from torch import nn
from torch.nn.functional import mse_loss

import hvtrain
from tests.gpu.cards import needs_two_cards, own_card
from tests.pool import Ranks, on_pool
from tests.proof.models import warnings_said
from tests.proof.test_obstacles import BATCHES, apart, centred, with_quantised_weight
from tests.toys import Oracle, make_trainer

pytestmark = pytest.mark.gpu
TWO_STAGES = Ranks("gloo", 2, stages=2)


def check_weights_that_cannot_be_lent(pipeline):
    pipeline = pipeline | {"microbatches": 4}
    oracle = Oracle(with_quantised_weight(apart))
    trainer = make_trainer(with_quantised_weight(apart), mse_loss, pipeline)
    trainer.step(*BATCHES[0])
    oracle.step(BATCHES[0])
    oracle.assert_same_weights(trainer.pipe, 1e-4)
    trainer = make_trainer(with_quantised_weight(centred), mse_loss, pipeline)
    with pytest.raises(hvtrain.InputError, match=r"could not prove.*differs by"):
        trainer.step(*BATCHES[0])


@needs_two_cards
def test_weights_that_cannot_be_lent():
    check_weights_that_cannot_be_lent({"devices": ["cuda:0", "cuda:1"]})


@on_pool(TWO_STAGES)
def test_weights_that_cannot_be_lent_to_another_rank(job):
    check_weights_that_cannot_be_lent(own_card(job))


class Counting(nn.Linear):
    def forward(self, x):
        self.calls = getattr(self, "calls", 0) + x.new_ones(())
        return super().forward(x) * self.calls


@on_pool(TWO_STAGES)
def test_an_attribute_and_the_inputs_are_borrowed_from_another_card(job):
    model = nn.Sequential(Counting(8, 8), nn.Linear(8, 8))
    trainer = make_trainer(model, mse_loss, own_card(job) | {"microbatches": 2})
    x, y = BATCHES[0]
    with warnings_said() as said:
        trainer.step(x + job.rank, y)
    assert said == [], said
    if job.rank == 0:
        assert model[0].calls == 2
