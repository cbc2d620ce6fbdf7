import json

import pytest
import torch

from hvtrain import InputError
from hvtrain.uniter.commands.infer import infer
from hvtrain.uniter.config.inference import load_inference
from tests.cli.in_process import hvtrain_command
from tests.uniter.small_data import dump, task_of

REGIONS = {"conf_th": 0.2, "max_bb": 5, "min_bb": 2, "num_bb": 7}


@pytest.fixture
def flags_of(data, tmp_path):
    def flags_of(task, txt_db, img_db):
        torch.save(task_of(data, task).build_model().state_dict(), tmp_path / "weights.pt")
        return {
            **{"task": task, "txt_db": str(data / txt_db), "img_db": str(data / img_db)},
            **{"model_config": str(data / "model.json"), "n_workers": 0},
            **{"checkpoint": str(tmp_path / "weights.pt"), "output_dir": str(tmp_path / "out")},
        }

    return flags_of


def test_tmp_file_gains_a_line_of_accuracies_for_each_command(flags_of, data, tmp_path):
    databases = [tmp_path / name for name in ("refcoco+_val.db", "=own.db")]
    for database in databases:
        database.symlink_to(data / "re.db")
    tmp_file, expected = tmp_path / "new/scores.txt", ""
    for kind in ("gt", "det"):
        flags = flags_of("re", "re.db", f"re_coco_{kind}") | REGIONS
        flags |= {"txt_db": ":".join(map(str, databases)), "tmp_file": str(tmp_file)}
        first, second = infer(load_inference(flags))
        val, own = 100 * first["valid/refcoco+_val_acc"], 100 * second["valid/=own_acc"]
        expected += f"val-acc({kind}): {val:.2f}% '=own-acc({kind}): {own:.2f}% \n"
    assert tmp_file.read_text() == expected


def test_a_tmp_file_that_cannot_be_filled_is_refused_before_the_work(flags_of, tmp_path):
    folder = {"tmp_file": str(tmp_path)}
    with pytest.raises(InputError, match="Cannot add to --tmp_file"):
        infer(load_inference(flags_of("re", "re.db", "re_coco_gt") | folder))
    assert not (tmp_path / "out/results_test").exists()
    with pytest.raises(InputError, match="--tmp_file is for the re task"):
        load_inference(flags_of("itm", "captions.db", "images") | folder)


def test_train_config_gives_the_region_keys_only_and_outranks_flags(flags_of, tmp_path, caplog):
    dump(tmp_path / "hps.json", REGIONS | {"compressed_db": True, "train_datasets": []})
    flags = flags_of("itm", "captions.db", "images") | {"max_bb": 9, "mount": f"/run={tmp_path}"}
    del flags["task"]  # the original's command has none
    words = [f"--{key}={value}" for key, value in flags.items()]
    assert hvtrain_command("infer", *words, "--train_config", "/run/hps.json").code == 0
    used = json.loads((tmp_path / "out/config.json").read_text())
    assert used.items() >= (REGIONS | {"compressed_db": False}).items()
    assert "--max_bb is not used" in caplog.text


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"conf_th": 0.2, "num_bb": 7}, "hps.json lacks max_bb, min_bb"),
        (REGIONS | {"max_bb": "many"}, "hps.json: max_bb is 'many'"),
    ],
)
def test_a_bad_train_config_is_named(flags_of, tmp_path, values, message):
    flags = flags_of("itm", "captions.db", "images") | {"max_bb": 9}
    with pytest.raises(InputError, match=message):
        load_inference(flags | {"train_config": str(dump(tmp_path / "hps.json", values))})
