import json
import shutil
import sys
import tracemalloc

import lmdb
import numpy as np
import pytest

from hvtrain import InputError
from hvtrain.files import write_csv
from hvtrain.uniter.commands.check import check
from hvtrain.uniter.data.corpus import Databases, Shard
from hvtrain.uniter.data.image_db import ImageDb, RegionRule
from hvtrain.uniter.data.sampler import TokenBuckets
from hvtrain.uniter.data.text_db import TextDb
from hvtrain.uniter.data.writers import write_image_db, write_text_db
from tests.uniter.small_data import (
    ARCHITECTURE,
    RULE,
    TEXTS,
    VOCABULARY,
    dump,
    options_of,
    random_image,
)

RECORD = {"input_ids": [5, 6], "img_fname": "0.npz"}


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize(("conf_th", "kept"), [(0.2, 3), (0.9, 2), (0.0, 4), (-1, 5)])
def test_images_keep_their_leading_regions(compressed, conf_th, kept, tmp_path):
    image = random_image(np.random.default_rng(0), 6) | {"conf": np.array([5, 4, 3, 1, 1, 1]) / 10}
    rule = RegionRule(conf_th, max_bb=4, min_bb=2, num_bb=5, compressed_db=compressed)
    write_image_db(tmp_path / "cut", [("a", image)], rule)
    folders = [tmp_path / "cut"]
    if not rule.is_fixed:  # an `all` database applies the rule as it is read
        whole = RegionRule(-1, compressed_db=compressed)
        write_image_db(tmp_path / "whole", [("a", image)], whole)
        (tmp_path / "whole" / whole.subfolder()).rename(tmp_path / "whole" / rule.subfolder(False))
        folders.append(tmp_path / "whole")
    for folder in folders:
        features, boxes, labels, _ = ImageDb(folder, rule).regions("a", with_labels=True)
        assert np.array_equal(features, image["features"][:kept].astype(np.float16))
        assert np.array_equal(labels, image["soft_labels"][:kept].astype(np.float16))
        assert np.allclose(boxes[:, 6], image["norm_bb"][:kept, 4:].prod(1), atol=1e-3)


def test_replicas_share_out_the_texts_that_are_short_enough(data):
    lengths = json.loads((data / "vqa.db/id2len.json").read_text())
    short = [key for key, length in lengths.items() if length <= 4]
    for replica in range(3):
        databases = Databases(RULE, Shard(replica, 3))
        corpus = databases.corpus(str(data / "vqa.db"), [databases.images(str(data / "images"))], 4)
        assert corpus.ids == short[replica::3]
        assert corpus.dropped == TEXTS - len(short) > 0


def test_a_failed_write_leaves_nothing_and_a_database_is_never_overwritten(tmp_path):
    with pytest.raises(InputError, match="'a' occurs twice"):
        write_text_db(tmp_path / "t.db", [("a", RECORD)] * 2, VOCABULARY, "toy")
    with pytest.raises(InputError, match="beyond float16"):
        write_image_db(tmp_path / "i", [("a", {"features": np.full((2, 2), 1e6)})], RULE)
    assert not list(tmp_path.iterdir())
    write_text_db(tmp_path / "t.db", [("a", RECORD)], VOCABULARY, "toy")
    with pytest.raises(InputError, match="not empty"):
        write_text_db(tmp_path / "t.db", [("b", RECORD)], VOCABULARY, "toy")
    assert TextDb(tmp_path / "t.db").record("a") == RECORD


def _truncate(folder):
    (folder / "data.mdb").write_bytes((folder / "data.mdb").read_bytes()[:10_000])


def _scramble_records(folder):
    with lmdb.open(str(folder)) as environment, environment.begin(write=True) as transaction:
        for number in range(TEXTS):
            transaction.put(str(number).encode(), b"not lz4")


def _edit(name, changes):
    return lambda folder: dump(folder / name, json.loads((folder / name).read_text()) | changes)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (_truncate, "data.mdb is truncated"),
        (lambda folder: (folder / "data.mdb").write_text("<html>"), "not a readable LMDB"),
        (lambda folder: (folder / "data.mdb").unlink(), "has no data.mdb"),
        (lambda folder: (folder / "id2len.json").unlink(), "Cannot read .*id2len.json"),
        (shutil.rmtree, "missing: .*copy.db.*--mount"),
        (_scramble_records, "is damaged"),
        (_edit("id2len.json", {"0": "long"}), "not a token count"),
        (_edit("id2len.json", {"new": 3}), "lists 62 texts"),
        (_edit("txt2img.json", {"0": "other.npz"}), "lacks 1 of the 13 images .* 'other.npz'"),
        (_edit("meta.json", {"bert": "another"}), "one tokenizer"),
        (_edit("meta.json", {"hvtrain_format": 2}), "newer hvtrain"),
    ],
)
def test_a_damaged_database_is_named(damage, message, data, tmp_path):
    damage(shutil.copytree(data / "vqa.db", tmp_path / "copy.db"))
    with pytest.raises(InputError, match=message):
        list(check(options_of(data, "vqa", val_txt_db=str(tmp_path / "copy.db"))))


def test_settings_that_do_not_fit_the_data_are_named(data, tmp_path):
    def model(name, **sizes):
        return {"model_config": str(dump(tmp_path / name, ARCHITECTURE | sizes))}

    for variant, flags, message in [
        ("vqa", {"train_batch_size": 4096}, "epoch of .* is empty"),
        ("vqa", {"max_txt_len": 0}, "has 0 examples within max_txt_len"),
        ("vqa", {"val_batch_size": 16}, r"val_batch_size=16 .* at least \d+"),
        ("vqa", {"max_bb": 100}, "it holds: feat_th0.2_max5_min2"),
        ("vqa", {"train_txt_dbs": [str(data / "captions.db")]}, "has no label"),
        ("vqa", {"val_txt_db": str(data / "nlvr2.db")}, "needs 1 image"),
        ("vqa", model("a", vocab_size=10), "Set vocab_size"),
        ("vqa", model("b", img_dim=9), '"img_dim": 8'),
        ("vqa", model("c", max_position_embeddings=3), "max_position_embeddings is 3"),
        ("vqa", model("d", hidden_size=2**16, num_hidden_layers=1000), "more than this machine"),
        ("pretrain", model("e", img_label_dim=9), '"img_label_dim": 5'),
        ("ve", {"train_txt_db": str(data / "vqa.db")}, "there are 3 answers"),
        ("vcr", {"val_img_db": f"{data}/images;{data}/images"}, "must be GT;DETECTED"),
        ("itm", {"negative_size": 12}, "Lower negative_size"),
        ("re", {"train_img_db": str(data / "re_coco_det")}, "needs the annotated regions"),
    ]:
        with pytest.raises(InputError, match=message):
            list(check(options_of(data, variant, **flags)))


def test_check_reports_dropped_texts_and_every_missing_database(data):
    findings = "\n".join(check(options_of(data, "vqa", max_txt_len=5)))
    assert "after dropping" in findings
    with pytest.raises(InputError, match=r"(?s)missing: /txt/a, /img/b\..*no checkpoint at /c.pt"):
        list(
            check(
                options_of(
                    data, "vqa", val_txt_db="/txt/a", val_img_db="/img/b", checkpoint="/c.pt"
                )
            )
        )


def test_ids_stay_text_in_a_spreadsheet(tmp_path):
    write_csv(tmp_path / "a.csv", [("=1+1", -1.5), ("a,b", True)])
    assert (tmp_path / "a.csv").read_text() == '\'=1+1,-1.5\n"a,b",True\n'


def _cost_of_opening(folder, texts):
    """Python's function calls, which unlike seconds are exact, and the peak of memory."""
    image = {"features": np.zeros((2, 1)), "norm_bb": np.zeros((2, 6))}
    write_image_db(folder / "img", ((f"{n}.npz", image) for n in range(texts // 5)), RULE)
    records = ((str(n), RECORD | {"img_fname": f"{n // 5}.npz"}) for n in range(texts))
    write_text_db(folder / "txt", records, VOCABULARY, "toy")
    calls = 0

    def count(*_):
        nonlocal calls
        calls += 1

    tracemalloc.start()
    sys.setprofile(count)
    try:
        databases = Databases(RULE, Shard())
        corpus = databases.corpus(str(folder / "txt"), [databases.images(str(folder / "img"))], 60)
        TokenBuckets(4096, "")(corpus.text_lengths + corpus.region_counts, np.random.default_rng())
        return calls, tracemalloc.get_traced_memory()[1]
    finally:
        sys.setprofile(None)
        tracemalloc.stop()


@pytest.mark.parametrize("texts", [2000, pytest.param(100_000, marks=pytest.mark.exhaustive)])
def test_opening_ten_times_the_examples_costs_about_ten_times_as_much(texts, tmp_path):
    small = _cost_of_opening(tmp_path / "small", texts)
    large = _cost_of_opening(tmp_path / "large", 10 * texts)
    assert large[0] < 10.5 * small[0]
    assert large[1] < 12 * small[1]
