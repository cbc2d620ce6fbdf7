import json
import sys
import unicodedata
from pathlib import Path

import numpy as np
import pytest

from hvtrain.uniter.data.image_db import ImageDb, RegionRule
from hvtrain.uniter.data.text_db import TextDb
from tests.cli.in_process import hvtrain_command

WORDS = "[PAD] [unused1] [UNK] [CLS] [SEP] [MASK] a dog ##s café sit ? [ ] SEP"
ID = {word: number for number, word in enumerate(WORDS.split())}
STATEMENTS = [
    {"identifier": "dev-850-0-0", "sentence": "dogs sit", "label": "True"},
    {"identifier": "dev-850-1-3", "sentence": "a café", "label": "False"},
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in STATEMENTS)
BOXES = np.array([[0, 0, 0.5, 1], [0.25, 0.5, 0.5, 1], [0, 0, 1, 1]])


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    pytest.importorskip("transformers")
    folder = tmp_path_factory.mktemp("tokenizer")
    (folder / "vocab.txt").write_text("\n".join(ID), "utf-8")
    settings = {"tokenizer_class": "BertTokenizer", "do_lower_case": False}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    (tmp_path / "l'été [bold]").mkdir()
    monkeypatch.chdir(tmp_path / "l'été [bold]")


@pytest.fixture
def prepare(tokenizer):
    def prepare(kind, content, *flags, output="db"):
        source = save("source.json", content)
        flags = ["--output", output, "--tokenizer", tokenizer, *flags]
        return hvtrain_command("prepare", kind, source, *flags)

    return prepare


def save(name, content):
    if isinstance(content, dict | list):
        rows = content if isinstance(content, list) else [content]
        content = "\n".join(map(json.dumps, rows))
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def records(folder="db"):
    database = TextDb(Path(folder))
    return {key: database.record(key) for key in database.lengths()}


def assert_refused(ran, message):
    assert ran.code == 2
    assert message in ran.err
    assert not [path for path in Path().iterdir() if "db" in path.name]


def vqa_files(*panels):
    questions = [
        {"question_id": n, "image_id": 42, "question": "a dog?"} for n in range(len(panels))
    ]
    votes = [
        {"question_id": n, "answers": [{"answer": a} for a in p]} for n, p in enumerate(panels)
    ]
    save("answers.json", {"annotations": votes})
    return {"data_subtype": "val2014", "questions": questions}


def test_vqa_scores_are_the_official_accuracy_and_splits_share_labels(prepare):
    panel = ["yes"] * 4 + ["café"] * 3 + ["2"] * 2 + ["no"]
    questions = vqa_files(panel, ["no"] * 10, ["no"], [2], [unicodedata.normalize("NFD", "Café")])
    assert prepare("vqa", questions, "--annotations", "answers.json", "--top_answers", 9).code == 0
    labels = json.loads(Path("db/ans2label.json").read_text())
    assert list(labels) == ["no", "2", "café", "yes"]
    first = records()["0"]
    assert first["img_fname"] == "coco_val2014_000000000042.npz"
    assert first["input_ids"] == [ID["a"], ID["dog"], ID["?"]]
    nines = [panel[:n] + panel[n + 1 :] for n in range(10)]
    official = [np.mean([min(1, nine.count(answer) / 3) for nine in nines]) for answer in labels]
    assert first["target"] == {"labels": [0, 1, 2, 3], "scores": pytest.approx(official)}
    assert records()["4"]["target"] == {"labels": [2], "scores": [1.0]}

    flags = ["--annotations", "answers.json", "--ans2label", "db/ans2label.json"]
    ran = prepare("vqa", vqa_files(["yes"], ["maybe"]), *flags, output="val")
    assert [record["target"]["labels"] for record in records("val").values()] == [[3], []]
    assert "1 have no answer among the known ones" in ran.out


def test_unlabelled_questions_take_the_users_image_names(prepare):
    assert prepare("vqa", vqa_files([]), "--image_name", "{x}_{id:04}.npz").code == 0
    assert records()["0"]["img_fname"] == "{x}_0042.npz"
    assert "target" not in records()["0"]


def test_vqa_files_and_flags_that_do_not_belong_together_are_refused(prepare):
    questions, answers = vqa_files(["no"], ["no"]), ["--annotations", "answers.json"]
    vqa_files(["no"])
    assert_refused(prepare("vqa", questions, *answers, "--top_answers", 1), "of this split")
    assert_refused(prepare("vqa", questions, *answers), "exactly one of")
    assert_refused(prepare("vqa", questions, "--image_name", "x.npz"), "must hold {id}")
    assert_refused(prepare("vqa", {"questions": []}), "--image_name")
    assert_refused(prepare("vqa", {"annotations": []}), "has no 'questions'")
    labels = ["--ans2label", save("labels.json", {"no": 1})]
    assert_refused(prepare("vqa", questions, *answers, *labels), "counting from 0")


SAVED_AS = {
    "clean": LINES,
    "bom": "\ufeff" + LINES,
    "joined": LINES.replace("\n", "\n\ufeff"),
    "crlf": LINES.replace("\n", "\r\n\r\n"),
    "utf-16": LINES.encode("utf-16"),
    "list": json.dumps(STATEMENTS, indent=2),
    "decomposed": unicodedata.normalize("NFD", LINES),
    "no-break-space": LINES.replace("dogs sit", "dogs\xa0sit"),
    "line-separator": LINES.replace("dogs sit", "dogs\u2028sit"),
    "booleans": LINES.replace('"True"', "true").replace('"False"', "0"),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_nlvr2_gives_the_same_records_however_it_was_saved(prepare, form):
    assert prepare("nlvr2", SAVED_AS[form]).code == 0
    first, second = records().values()
    assert first["input_ids"] == [ID["dog"], ID["##s"], ID["sit"]]
    assert second["input_ids"] == [ID["a"], ID["café"]]
    assert second["img_fname"] == ["nlvr2_dev-850-1-img0.npz", "nlvr2_dev-850-1-img1.npz"]
    assert (first["target"], second["target"]) == (1, 0)
    assert TextDb(Path("db")).vocabulary.v_range == (ID["a"], len(ID))


REFUSALS = {
    "line 2, is not valid JSON": LINES[:-9],
    "line 3 repeats the id 'dev-850-0-0' of source.json, line 1": LINES * 2,
    "line 2: label is 'maybe'": LINES.replace("False", "maybe"),
    "the key 'Label' is not read": LINES.replace("label", "Label"),
    "'answer' is not read. Did you mean 'label'": LINES.replace("label", "answer"),
    "'Dev-850-0-0'. It must be in lower case": LINES.replace("dev", "Dev"),
    "'label' appears more than once": LINES.replace('"label"', '"label": 0, "label"'),
    "sentence is 7": LINES.replace('"a café"', "7"),
    "limit of 10,000 characters": LINES.replace("café", "a" * 10_000),
    "It must be some text": LINES.replace("café", "\\ud800"),
    "has no tokens": LINES.replace("a café", "\\u0000"),
    "Save it as UTF-8": LINES.encode("cp1252"),
    "nested too deeply": "[" * 100_000,
    "holds no texts": "",
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_bad_file_is_refused_by_its_line_and_leaves_nothing(prepare, message):
    assert_refused(prepare("nlvr2", REFUSALS[message]), message)


def test_snli_ve_labels_have_the_originals_numbers(prepare):
    rows = [
        {"Flickr30K_ID": "34", "pairID": label, "sentence2": "a dog", "gold_label": label}
        for label in ("contradiction", "entailment", "neutral", "-")
    ]
    assert prepare("ve", rows).code == 0
    assert [record["target"]["labels"] for record in records().values()] == [[0], [1], [2], []]
    assert records()["-"]["img_fname"] == "flickr30k_000000000034.npz"


HYPOTHESIS = {"Flickr30K_ID": "34.0", "pairID": "7.0", "sentence1": "a", "sentence2": "a dog"}


@pytest.mark.parametrize("key", ["label", "Gold Label", "goldLabel", "gold_lable", "target"])
def test_a_label_under_another_name_is_refused(prepare, key):
    ran = prepare("ve", [HYPOTHESIS | {"gold_label": None, key: "neutral"}])
    assert_refused(ran, f"line 1: the key {key!r} is not read. Did you mean 'gold_label'?")


def test_unlabelled_splits_may_have_the_data_sets_other_keys(prepare):
    extras = {"annotator_labels": ["neutral"], "captionID": "34.jpg#4", "sentence2_parse": "()"}
    assert "none has a label" in prepare("ve", [HYPOTHESIS | extras]).out
    assert records()["7"]["img_fname"] == "flickr30k_000000000034.npz"
    assert "target" not in records()["7"]
    extras = {"validation": {"61": "True"}, "writer": "1", "synset": "dog", "left_url": "a"}
    prepare("nlvr2", [{"identifier": "Own-1", "sentence": "a"} | extras], output="nlvr2")
    assert records("nlvr2")["Own-1"]["target"] is None


def test_a_captions_id_is_kept_or_its_other_name_is_refused(prepare):
    row = {"image": "9.0", "caption": "a", "image_id": 9, "vid": 3}
    assert_refused(prepare("captions", [row | {"caption_id": 5}]), "Did you mean 'id'?")
    prepare("captions", [row, row | {"id": "5.0", "caption_id": 6}])
    assert json.loads(Path("db/img2txts.json").read_text()) == {"9.npz": ["0", "5"]}


def one_question(split, image):
    question = {"question_id": "7.0", "image_id": image, "question": "a dog?"}
    return {"data_subtype": split, "questions": [question]}


@pytest.mark.parametrize(
    ("split", "image", "name"),
    [
        ("Val2014", "100.0", "val2014_000000000100"),
        ("val 2014", 100.0, "val2014_000000000100"),
        ("Test_Dev2015", "100,00", "test2015_000000000100"),
        ("my_split", "0a1b2c3d4e5f6", "my_split_0a1b2c3d4e5f6"),
    ],
)
def test_vqa_image_names_do_not_depend_on_spelling(prepare, split, image, name):
    assert prepare("vqa", one_question(split, image)).code == 0
    assert records()["7"]["img_fname"] == f"coco_{name}.npz"


@pytest.mark.parametrize("image", ["1,000", "1.000", "1.23457E+11", "1e2", "COCO_val2014_9.jpg"])
def test_an_image_id_that_would_give_a_wrong_name_is_refused(prepare, image):
    assert_refused(prepare("vqa", one_question("val2014", image)), f"image_id is {image!r}")


def test_a_split_that_is_not_a_file_name_is_refused(prepare):
    assert_refused(prepare("vqa", one_question("My split", 1)), "data_subtype is 'My split'")


def test_captions_come_from_coco_or_from_lines_and_stay_text(prepare):
    images = [{"id": 9, "file_name": "COCO_val2014_000000000009.jpg"}]
    coco = {"images": images, "annotations": [{"id": 5, "image_id": 9, "caption": "a [SEP] cat"}]}
    assert "1 of all 5 are unknown" in prepare("captions", coco).out
    assert records()["5"]["input_ids"] == [ID[word] for word in ("a", "[", "SEP", "]", "[UNK]")]
    assert records()["5"]["img_fname"] == "coco_val2014_000000000009.npz"
    prepare("captions", [{"image": "C:\\pics\\a.b.JPG", "caption": "dogs"}] * 2, output="lines")
    assert json.loads(Path("lines/img2txts.json").read_text()) == {"a.b.npz": ["0", "1"]}


def test_an_existing_folder_and_a_folder_with_no_tokenizer_are_refused(prepare):
    Path("empty").mkdir()
    assert_refused(prepare("nlvr2", LINES, "--tokenizer", "empty"), "--tokenizer empty")
    assert_refused(prepare("nlvr2", LINES, output="."), "is not empty")


@pytest.mark.exhaustive
def test_the_default_tokenizer_is_that_of_the_released_databases():
    assert hvtrain_command("prepare", "nlvr2", save("a.json", LINES), "--output", "db").code == 0
    database = TextDb(Path("db"))
    assert database.tokenizer == "bert-base-cased"
    expected = {"CLS": 101, "SEP": 102, "MASK": 103, "v_range": [106, 28996]}
    assert database.vocabulary.as_json() == expected


def save_image(name, **changes):
    Path("features").mkdir(exist_ok=True)
    arrays = {"features": np.eye(3, 8), "norm_bb": BOXES, "conf": np.array([0.5, 0.1, 0.9])}
    np.savez(
        Path("features", name), **{k: v for k, v in (arrays | changes).items() if v is not None}
    )


def prepare_images(*flags):
    return hvtrain_command("prepare", "images", "features", "--output", "db", *flags)


@pytest.mark.parametrize(
    ("flags", "rule", "kept"),
    [
        (["--min_bb", 1], RegionRule(min_bb=1), [2, 0]),
        (
            ["--conf_th", -1, "--num_bb", 2, "--compressed_db"],
            RegionRule(-1, 1, 1, 2, True),
            [0, 1],
        ),
    ],
)
def test_images_keep_the_regions_that_the_rule_names(flags, rule, kept):
    save_image("é.npz", info=np.array([{"never": "unpickled"}]))
    save("features/._é.npz", b"macOS")
    assert prepare_images(*flags).code == 0
    regions = ImageDb(Path("db"), rule).regions("é.npz")
    np.testing.assert_array_equal(regions.features, np.eye(3, 8)[kept])
    sizes = np.array([[0.5, 1, 0.5], [0.25, 0.5, 0.125], [1, 1, 1]])
    np.testing.assert_array_equal(regions.boxes, np.hstack([BOXES, sizes])[kept])


def test_arrays_are_found_in_any_case_among_a_detectors_others():
    others = {"bbox": BOXES * 640, "image_w": 640, "num_bbox": 3, "attrs_conf": np.ones(3)}
    save_image("a.npz", conf=None, Conf=[0.5, 0.1, 0.9], Soft_Labels=np.eye(3), **others)
    assert prepare_images("--min_bb", 1).code == 0
    regions = ImageDb(Path("db"), RegionRule(min_bb=1)).regions("a.npz")
    np.testing.assert_array_equal(regions.features, np.eye(3, 8)[[2, 0]])
    assert "conf, soft_labels (3)" in prepare_images("--output", "again").out


def test_a_fixed_count_of_regions_needs_no_confidences():
    save_image("a.npz", conf=None, scores=[50, 10, 90])
    assert prepare_images("--conf_th", -1).code == 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"conf": np.array([50, 10, 90])}, "conf has values from 10 to 90"),
        ({"soft_labels": -np.eye(3)}, "soft_labels has values from -1"),
        ({"conf": None, "scores": np.ones(3)}, "'scores' is not read. Did you mean 'conf'"),
        ({"soft_label": np.eye(3)}, "Did you mean 'soft_labels'"),
        ({"cls_prob": np.eye(3)}, "Did you mean 'soft_labels'"),
        ({"norm_bb": BOXES * 640}, "fractions of the image's size"),
        ({"norm_bb": None}, "must hold features and norm_bb"),
        ({"features": np.ones((3, 9))}, "features (9)"),
        ({"conf": np.ones(2)}, "conf is float64 of shape (2,)"),
        ({"features": np.full((3, 8), np.nan)}, "has NaN"),
        ({"features": np.array([print], object)}, "plain numeric arrays"),
        (None, "Cannot read features/b.npz"),
    ],
)
def test_a_bad_image_is_named_and_leaves_nothing(changes, message):
    save_image("a.npz")
    save_image("b.npz", **changes or {})
    if changes is None:
        save("features/b.npz", Path("features/b.npz").read_bytes()[:200])
    ran = prepare_images()
    assert_refused(ran, message)
    assert "b.npz" in ran.err


def test_a_missing_extra_gets_its_command(prepare, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert_refused(prepare("nlvr2", LINES), "pip install '.[prepare]'")
