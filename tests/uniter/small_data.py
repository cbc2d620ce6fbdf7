"""Small random databases in UNITER's formats, and a config for every task on them."""

import json

import numpy as np

from hvtrain.uniter.config.loading import load_options
from hvtrain.uniter.data.corpus import Shard
from hvtrain.uniter.data.image_db import RegionRule
from hvtrain.uniter.data.text_db import Vocabulary
from hvtrain.uniter.data.writers import write_image_db, write_text_db
from hvtrain.uniter.tasks.registry import make_task

RULE = RegionRule(conf_th=0.2, max_bb=5, min_bb=2)
VOCABULARY = Vocabulary(CLS=1, SEP=2, MASK=3, v_range=(4, 40))
IMAGES, TEXTS, ANSWERS = 12, 61, 7
ARCHITECTURE = {
    **{"vocab_size": 40, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2},
    **{"intermediate_size": 24, "img_dim": 8, "img_label_dim": 5, "initializer_range": 0.2},
}
VARIANTS = [
    *("vqa", "ve", "nlvr2-paired", "nlvr2-triplet", "nlvr2-paired-attn", "itm", "itm-hard"),
    *("re", "re-rank", "vcr", "pretrain", "pretrain-vcr"),
]


def random_image(rng, regions):
    corners, sizes = rng.uniform(0, 0.5, (2, regions, 2))
    return {
        "features": rng.normal(size=(regions, ARCHITECTURE["img_dim"])),
        "norm_bb": np.hstack([corners, corners + sizes, sizes]),
        "conf": np.sort(rng.uniform(0, 0.5, regions))[::-1],
        "soft_labels": rng.dirichlet(np.ones(ARCHITECTURE["img_label_dim"]), regions),
    }


def write_all(root):
    rng = np.random.default_rng(0)

    def words():
        return rng.integers(*VOCABULARY.v_range, rng.integers(2, 7)).tolist()

    def texts(name, fields):
        records = {
            str(n): {"input_ids": words(), "img_fname": f"{n % IMAGES}.npz"} | fields(n)
            for n in range(TEXTS)
        }
        write_text_db(root / name, records.items(), VOCABULARY, "toy")
        return records

    def images(name, rule, key="{}.npz"):
        arrays = [(key.format(n), random_image(rng, 2 + n % 4)) for n in range(IMAGES)]
        write_image_db(root / name, arrays, rule)

    def two_images(n):
        return {"img_fname": [f"{n % IMAGES}.npz", f"{(n + 1) % IMAGES}.npz"]}

    def vcr_fields(n):
        choices = {key: [words() for _ in range(4)] for key in ("input_ids_as", "input_ids_rs")}
        return two_images(n) | choices | {"qa_target": n % 4, "qar_target": n % 3}

    images("images", RULE)
    images("vcr_gt", RULE.for_ground_truth())
    images("re_coco_gt", RULE.for_ground_truth(), "visual_grounding_coco_gt_{:012}.npz")
    images("re_coco_det", RULE, "visual_grounding_det_coco_{:012}.npz")
    texts("vqa.db", lambda n: {"target": {"labels": [n % ANSWERS], "scores": [0.9]}})
    texts("ve.db", lambda n: {"target": {"labels": [n % 3], "scores": [1.0]}})
    texts("nlvr2.db", lambda n: two_images(n) | {"target": n % 2})
    texts("unlabelled_nlvr2.db", lambda n: two_images(n) | {"target": None})
    texts("captions.db", lambda n: {})
    texts("vcr.db", vcr_fields)
    for subtask, length in (("qa", 12), ("qar", 18)):
        dump(root / f"vcr.db/id2len_{subtask}.json", {str(n): length for n in range(TEXTS)})
    _write_referring_files(root / "re.db", texts("re.db", _referring_fields))
    dump(root / "vqa.db/ans2label.json", {f"answer {n}": n for n in range(ANSWERS)})
    dump(root / "model.json", ARCHITECTURE)
    for variant in VARIANTS:
        dump(root / f"{variant}.json", config_of(variant, root))


def _box(annotation):
    return [20.0 * (annotation % 10), 5.0, 15.0, 30.0]


def _referring_fields(n):
    annotation = 10 * (n % IMAGES) + n % 2
    return {"image_id": n % IMAGES, "ann_id": annotation, "bbox": _box(annotation)}


def _write_referring_files(folder, records):
    scenes = [
        {"id": n, "ann_ids": [10 * n + k for k in range(2 + n % 4)], "width": 100, "height": 50}
        for n in range(IMAGES)
    ]
    refs = [{"image_id": r["image_id"], "sent_ids": [int(key)]} for key, r in records.items()]
    objects = [{"id": k, "bbox": _box(k)} for scene in scenes for k in scene["ann_ids"]]
    for name, value in (("images", scenes), ("refs", refs), ("annotations", objects)):
        dump(folder / f"{name}.json", value)


def dump(path, value):
    path.write_text(json.dumps(value))
    return path


def config_of(variant, root):
    images, vcr_images = f"{root}/images", f"{root}/vcr_gt;{root}/images"

    def databases(txt, img=images, splits=("train", "val"), many=False):
        keys = {
            f"{s}_{kind}_db": v
            for s in splits
            for kind, v in (("txt", f"{root}/{txt}"), ("img", img))
        }
        if many:
            keys |= {f"{k}s": [keys.pop(k)] for k in ("train_txt_db", "train_img_db")}
        return keys

    def datasets(txt, img, tasks):
        data = {"name": "toy", "db": [f"{root}/{txt}"], "img": [img], "tasks": tasks}
        mixed = data | {"mix_ratio": [1] * len(tasks)}
        return {"train_datasets": [mixed], "val_datasets": [data], "num_train_steps": 12}

    three = ("train", "val", "test")
    retrieval = databases("captions.db", many=True) | {"inf_minibatch_size": 7}
    referring = databases("re.db", f"{root}/re_coco_gt") | {
        "train_batch_size": 8,
        "decay": "linear",
    }
    big_batches = {"train_batch_size": 1024, "val_batch_size": 2048}
    own = {
        "vqa": databases("vqa.db", many=True),
        "ve": databases("ve.db", splits=three),
        **{
            f"nlvr2-{model}": databases("nlvr2.db", splits=three)
            | {"model": model, "use_img_type": True}
            for model in ("paired", "triplet", "paired-attn")
        },
        "itm": retrieval | {"train_batch_size": 4, "negative_size": 1},
        "itm-hard": retrieval
        | {"train_batch_size": 2, "negative_size": 5, "hard_neg_size": 2, "full_val": True},
        "re": referring | {"val_img_db": f"{root}/re_coco_det"},
        "re-rank": referring | {"mlp": 2, "train_loss": "rank"},
        "vcr": databases("vcr.db", vcr_images, many=True)
        | big_batches
        | {"checkpoint_from": "pretrain", "val_batch_size": 16},
        "pretrain": datasets("captions.db", images, ["mlm", "mrfr", "mrc", "mrckl", "itm"])
        | {"itm_ot_lambda": 0.1},
        "pretrain-vcr": datasets("vcr.db", vcr_images, ["mlm", "mrfr", "mrckl"]) | big_batches,
    }[variant]
    return {
        **{"model_config": f"{root}/model.json", "output_dir": f"{root}/runs/{variant}"},
        **{"max_bb": RULE.max_bb, "min_bb": RULE.min_bb, "n_workers": 0, "optim": "adamw"},
        **{"train_batch_size": 176, "val_batch_size": 400, "gradient_accumulation_steps": 2},
        **{"num_train_steps": 3, "warmup_steps": 1, "valid_steps": 100, "learning_rate": 1e-2},
        **own,
    }


def options_of(root, variant, **flags):
    return load_options(root / f"{variant}.json", flags)


def task_of(root, variant, replica=0, replicas=1, **flags):
    return make_task(options_of(root, variant, **flags), Shard(replica, replicas))
