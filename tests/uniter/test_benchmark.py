import pytest

from benchmarks import uniter
from hvtrain.uniter.config.architecture import Architecture
from tests.gpu.cards import REAL_CARD
from tests.uniter.small_data import ARCHITECTURE


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setenv("HVTRAIN_CHECK_STREAMS", "0")
    monkeypatch.setattr(uniter, "SIZES", Architecture(**ARCHITECTURE))
    monkeypatch.setattr(uniter, "BATCH_TOKENS", 1024)


@pytest.mark.parametrize("opt_level", ["O0", "O2"])
def test_the_benchmarks_two_forms_compute_the_same_updates(opt_level, monkeypatch):
    monkeypatch.setattr(uniter, "DROPOUT", 0.0)
    monkeypatch.setattr(uniter, "RATE", 1e-2)
    monkeypatch.setitem(uniter.OPT_LEVELS, "cpu", opt_level)
    steps = uniter.ours("cpu"), uniter.textbook("cpu")
    ours, textbook = ([float(step()) for _ in range(3)] for step in steps)
    assert ours == pytest.approx(textbook, rel=1e-4 if opt_level == "O0" else 1e-2)


@pytest.mark.parametrize("device", ["cpu", REAL_CARD])
def test_the_joined_update_asks_less_than_the_textbook_form(device):
    found = uniter.footprint(device)
    for cost in found["hvtrain"].keys() - {"peak MiB"}:
        assert 0 < found["hvtrain"][cost] < found["textbook"][cost] / 2
