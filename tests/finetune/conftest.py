import pytest

from tests.finetune.tiny import save_model


@pytest.fixture(autouse=True)
def without_the_race_checker(monkeypatch):
    """A fine-tune orders no streams of its own, and the checker slows every operation."""
    monkeypatch.setenv("HVTRAIN_CHECK_STREAMS", "0")


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))
