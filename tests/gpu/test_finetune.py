"""A fine-tune from a config on two cards, against the same one in float32."""

import pytest

from tests.finetune.runs import load, train_and_record, validations_of
from tests.finetune.tiny import options_for, rows_of, save_model, write_rows
from tests.gpu.cards import needs_two_cards

pytestmark = [pytest.mark.gpu, needs_two_cards]


@pytest.mark.parametrize(
    ("form", "lora_rank"),
    [("chats", None), pytest.param("preferences", 4, marks=pytest.mark.exhaustive)],
)
def test_it_trains_in_bfloat16_by_default(form, lora_rank, pool, tmp_path):
    model = save_model(tmp_path / "model")
    data = write_rows(tmp_path / "data.jsonl", rows_of(form))
    keys = {"val_file": data, "epochs": 2, "learning_rate": 3e-3, "lora_rank": lora_rank}
    exact = options_for(model, data, output_dir=tmp_path / "O0", opt_level="O0", samples=0, **keys)
    train_and_record(exact)
    keys |= {"pipeline_stages": 2, "sample_length": 2}
    options = options_for(model, data, output_dir=tmp_path / "run", **keys)
    pool("gloo", 2).run(train_and_record, options, stages=2)

    log = (tmp_path / "run/log/log.txt").read_text()
    assert "training in bf16" in log
    assert log.count("sample: ") == 4
    before, after = (found["valid/loss"] for found in validations_of(tmp_path / "O0").values())
    found = validations_of(tmp_path / "run")["2"]["valid/loss"]
    assert found == pytest.approx(after, abs=0.1 * (before - after))
    assert load(tmp_path / "run/model").num_parameters() == load(model).num_parameters()
