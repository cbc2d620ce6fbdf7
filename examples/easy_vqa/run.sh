#!/bin/sh
# easy-VQA from its package to a test score. From the clone's root:
#   sh examples/easy_vqa/run.sh NEW_FOLDER [STEPS]
set -eu
data=${1:?name a new folder}
steps=${2:-3000}
here=examples/easy_vqa

python $here/convert.py "$data"
hvtrain prepare images "$data/features" --output "$data/images" --conf_th -1 --num_bb 2
hvtrain prepare vqa "$data/train_questions.json" --output "$data/train.db" \
    --image_name 'train_{id}.npz' --annotations "$data/train_annotations.json" --top_answers 13
hvtrain prepare vqa "$data/val_questions.json" --output "$data/val.db" \
    --image_name 'val_{id}.npz' --annotations "$data/val_annotations.json" \
    --ans2label "$data/train.db/ans2label.json"
hvtrain prepare vqa "$data/test_questions.json" --output "$data/test.db" \
    --image_name 'test_{id}.npz'

hvtrain train --config $here/config.json --mount "/data=$data" --num_train_steps "$steps"
hvtrain infer --txt_db "$data/test.db" --img_db "$data/images" --output_dir "$data/run" \
    --checkpoint "$steps"
python $here/score.py "$data/run/results_test/results_${steps}_all.json"
