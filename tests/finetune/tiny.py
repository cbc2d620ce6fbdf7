"""A tiny chat model with its tokenizer, and small files to tune it on."""

import json

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from hvtrain.finetune.options import parse_options
from tests.launch import ROOT

ORDERS = ROOT / "examples/orders"
# The generation tags are for TRL, which finds the answers by them. hvtrain does not read them.
TEMPLATE = (
    "{% for m in messages %}{{ '<|start|>' + m.role + '\n' }}"
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content + '<|end|>' }}{% endgeneration %}"
    "{% else %}{{ m.content + '<|end|>' }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|start|>assistant\n' }}{% endif %}"
)
QUESTIONS = [
    ("Send two red mugs to Oslo.", "mug, red, 2"),
    ("A dozen pens", 'He said "pens"; so, pens.\nTwelve of them.'),
    ("When is it due?", "2024-01-01"),
    ("Which agent, in Málaga?", "007"),
    ("Is it in stock in Toronto, in yellow or in white?", "NA"),
    ("Lamps", "Our office in Lima needs three lamps, all green."),
]


def make_tokenizer(template=TEMPLATE):
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=400,
        special_tokens=["<|start|>", "<|end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train([str(ORDERS / "chats-val.jsonl")], trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|end|>", pad_token="<|end|>", chat_template=template
    )


def save_model(folder, template=TEMPLATE, words=8192):
    """With so many words, the loss is taken without whole logits, as a real model's is."""
    config = transformers.LlamaConfig(
        vocab_size=words,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=4,
        num_attention_heads=2,
        max_position_embeddings=256,
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=1,
        initializer_range=0.1,
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    make_tokenizer(template).save_pretrained(folder)
    return folder


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def rows_of(form):
    if form == "texts":
        return [{"text": f"{question} {answer}"} for question, answer in QUESTIONS]
    if form == "completions":
        return [{"prompt": question, "completion": answer} for question, answer in QUESTIONS]
    if form == "chats":
        turns = [[user(question), assistant(answer)] for question, answer in QUESTIONS]
        return [{"messages": turn + turns[0] * (n % 3)} for n, turn in enumerate(turns)]
    return [
        {
            "prompt": [user(question)],
            "chosen": [assistant(answer)],
            "rejected": [assistant(QUESTIONS[n - 1][1])],
        }
        for n, (question, answer) in enumerate(QUESTIONS)
    ]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def options_for(model, train_file, **keys):
    paths = {"pretrained_model": model, "train_file": train_file}
    values = json.loads(json.dumps(paths | keys, default=str))
    return parse_options(values, {}, "config.json")
