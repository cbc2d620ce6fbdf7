#!/bin/sh
# easy-VQA from its package to a test score. From the clone's root:
#   sh examples/easy_vqa/run.sh NEW_FOLDER [STEPS]
# It needs: pip install ".[prepare]" easy-vqa pillow
#
# In place of a detector, an image gets two regions: all of it, and the box around its shape. Their
# features are their pixels at 8 x 8. The model has 3 layers of width 48, and trains from random
# weights on nine tenths of the training images. Its last checkpoint is scored on the 1,000 test
# images. The baseline sees no image, and gives the commonest training answer to the same wording.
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
