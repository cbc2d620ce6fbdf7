"""Which tokens a file gives, and which of them are learnt."""

import csv
import io
import json
import runpy
from itertools import groupby
from pathlib import Path

import pytest

from hvtrain import InputError
from hvtrain.finetune.data.encoding import Encoder
from hvtrain.finetune.data.examples import read_examples
from hvtrain.finetune.data.rows import with_task
from tests.finetune.tiny import (
    ORDERS,
    QUESTIONS,
    TEMPLATE,
    assistant,
    make_tokenizer,
    options_for,
    rows_of,
    user,
    write_rows,
)

TOKENIZER = make_tokenizer()
# As Qwen3's does, it gives only the last answer its thoughts.
THINKING = TEMPLATE.replace("{% generation %}", "{% generation %}{{ '[think]' * loop.last }}")
# As some of Mistral's do, it puts the system's words into the last message, if that is a question.
MOVING = TEMPLATE.replace("{% else %}", "{% else %}{{ 'Be brief. ' * loop.last }}")
UNCLOSED = TEMPLATE.replace(" + '<|end|>' }}{% endgeneration", " }}{% endgeneration")
MUTE = TEMPLATE.replace("m.content", "''")
STRICT = "{{ raise_exception('Roles must alternate') }}"
ASKED = "<|start|>user\nHi<|end|><|start|>assistant\n"


def read(path, template=TEMPLATE, **keys):
    TOKENIZER.chat_template = template
    options = with_task(options_for("model", path, **keys))
    return read_examples(Path(path), Encoder(TOKENIZER, options), options)


def shown(path, **keys):
    """Each sequence as text, with «what is learnt»."""
    texts = []
    examples, _ = read(path, **keys)
    for index in range(len(examples)):
        for ids, is_label in examples[index]:
            runs = groupby(zip(ids.tolist(), is_label.tolist(), strict=True), lambda pair: pair[1])
            parts = [(learnt, TOKENIZER.decode([t for t, _ in run])) for learnt, run in runs]
            texts.append("".join(f"«{text}»" if learnt else text for learnt, text in parts))
    return texts


def as_csv(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


TWO_TURNS = [user("Hi"), assistant("A"), user("Hi"), assistant("B")]
PAIR = [f"{ASKED}«A<|end|>»", f"{ASKED}«B<|end|>»"]


@pytest.mark.parametrize(
    ("row", "keys", "expected"),
    [
        ({"text": "H there"}, {}, ["H« there<|end|>»"]),
        ({"text": "H there<|end|>"}, {}, ["H« there<|end|>»"]),
        ({"prompt": "Hi", "completion": 42}, {}, [f"{ASKED}«42<|end|>»"]),
        ({"prompt": "Hi", "completion": " A"}, {"use_chat_template": False}, ["Hi« A<|end|>»"]),
        ({"prompt": "Hi", "completion": " A"}, {"template": None}, ["Hi« A<|end|>»"]),
        (
            {"system": "S", "prompt": "Hi", "completion": "A"},
            {},
            [f"<|start|>system\nS<|end|>{PAIR[0]}"],
        ),
        ({"messages": [*TWO_TURNS, user("Bye")]}, {}, ["".join(PAIR)]),
        ({"messages": json.dumps(TWO_TURNS), "prompt": "Hi"}, {}, ["".join(PAIR)]),
        (
            {"prompt": TWO_TURNS[:3], "completion": TWO_TURNS[3:]},
            {},
            [f"{ASKED}A<|end|>{PAIR[1]}"],
        ),
        (
            {"messages": [user("Hi"), assistant("A") | {"weight": 0}, *TWO_TURNS[2:]]},
            {},
            [f"{ASKED}A<|end|>{PAIR[1]}"],
        ),
        (
            {"messages": TWO_TURNS},
            {"template": THINKING},
            [f"{ASKED}«[think]A<|end|>»", f"{ASKED}A<|end|>{ASKED}«[think]B<|end|>»"],
        ),
        (
            {"talk": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "A"}]},
            {"columns": ["messages=talk"]},
            PAIR[:1],
        ),
        (
            {"messages": [user([{"type": "text", "text": "Hi"}]), {"Role": "GPT", "Content": "A"}]},
            {},
            PAIR[:1],
        ),
        (
            {"prompt": "unused", "Question": "Hi", "completion": "A"},
            {"columns": {"prompt": "question"}},
            PAIR[:1],
        ),
        ({"messages": TWO_TURNS[:2]}, {"template": UNCLOSED}, PAIR[:1]),
        ({"prompt": "Hi", "chosen": "A", "rejected": "B"}, {}, PAIR),
        ({"chosen": TWO_TURNS[:2], "rejected": TWO_TURNS[2:]}, {}, PAIR),
        ({"prompt": "Hi", "chosen": TWO_TURNS[:2], "rejected": TWO_TURNS[2:]}, {}, PAIR),
        ({"messages": TWO_TURNS[:2], "chosen": "x", "rejected": "y"}, {"task": "sft"}, PAIR[:1]),
    ],
)
def test_only_the_answers_are_learnt(row, keys, expected, tmp_path):
    assert shown(write_rows(tmp_path / "data.jsonl", [row]), **keys) == expected


HEADER = ("prompt", "completion")
LINES = [json.dumps(row, ensure_ascii=False) for row in rows_of("completions")]
SAVED = {
    "marked.jsonl": ("\r\n\r\n".join(LINES) + "\r\n\r\n").encode("utf-8-sig"),
    "list.JSON": json.dumps(rows_of("completions"), indent=2).encode("utf-16"),
    "own.jsonl": "\n".join(line.replace('"prompt"', '"id": 1, "Prompt "') for line in LINES),
    "plain.csv": as_csv([HEADER, *QUESTIONS]),
    "windows.csv": as_csv([HEADER, *QUESTIONS], lineterminator="\n").replace("\n", "\r\n"),
    "excel.csv": as_csv([(), ("Prompt", "COMPLETION", ""), *QUESTIONS, ("", "")], delimiter=";"),
    "tabs.tsv": as_csv([HEADER, *QUESTIONS], delimiter="\t").encode("utf-16"),
    "indexed.csv": as_csv([("", *HEADER), *((n, *row) for n, row in enumerate(QUESTIONS))]),
    "spaced.csv": as_csv([HEADER, *QUESTIONS], quoting=csv.QUOTE_ALL).replace('","', '", "'),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_gives_the_texts_as_they_were_written(name, tmp_path):
    content = SAVED[name]
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    assert shown(tmp_path / name) == [
        f"<|start|>user\n{question}<|end|><|start|>assistant\n«{answer}<|end|>»"
        for question, answer in QUESTIONS
    ]


def test_parquet_gives_what_json_does(tmp_path):
    import datasets

    rows = rows_of("chats")
    rows[1]["messages"][0] = rows[1]["messages"][0] | {"name": "a key of one message alone"}
    datasets.Dataset.from_list(rows).to_parquet(tmp_path / "chats[1].parquet")
    assert shown(tmp_path / "chats[1].parquet") == shown(write_rows(tmp_path / "c.jsonl", rows))


def test_examples_that_are_cut_or_left_with_no_label_are_counted(tmp_path):
    sizes = [(1, 1), (1, 99), (99, 1), (1, 98), (98, 1), (97, 1)]
    rows = [{"prompt": "x" * asked, "completion": "y" * answer} for asked, answer in sizes]
    examples, tally = read(write_rows(tmp_path / "data.jsonl", rows), max_length=30)
    assert (len(examples), tally.cut, tally.unlabelled) == (3, 2, 3)
    assert tally.first_cut.endswith("line 2")
    assert tally.first_unlabelled.endswith("line 3")
    assert len(examples[1][0][0]) == 30


def test_the_turns_of_a_chat_are_held_out_together(tmp_path):
    rows = [{"messages": [user(f"#{n}#"), *TWO_TURNS[1:]]} for n in range(10)]
    examples, _ = read(write_rows(tmp_path / "data.jsonl", rows), template=THINKING)
    training, held_out = (
        [TOKENIZER.decode(part[n][0][0]).split("#")[1] for n in range(len(part))]
        for part in examples.split(0.3, seed=1)
    )
    assert (len(training), len(held_out)) == (14, 6)
    assert not set(training) & set(held_out)


GOOD = {"messages": TWO_TURNS}
DEEP = json.loads("[" * 70 + "]" * 70)


@pytest.mark.parametrize(
    ("rows", "keys", "message"),
    [
        ([], {}, "has no rows"),
        ([{"question": "a", "answer": "b"}], {}, r"line 1 has the columns .*question.*Rename"),
        ([{"text": "a", "chosen": "b", "rejectd": "c"}], {}, "line 1 has the columns"),
        ([GOOD], {"task": "dpo"}, "needs prompt, chosen and rejected"),
        ([GOOD], {"columns": {"text": "body"}}, "no column 'body'"),
        ([GOOD, {"text": "a"}], {}, "line 2 has no 'messages'"),
        ([{"text": "a", "Text": "b"}], {}, "two columns"),
        ([GOOD, {"messages": [user("Hi")]}], {}, "line 2 is a chat with no answer"),
        ([{"messages": [user("Hi"), assistant(" ")]}], {}, r"messages\[1\] is an empty answer"),
        ([{"messages": [{"role": "asistant", "content": "a"}]}], {}, "role 'asistant'"),
        ([{"messages": ["Hi", "A"]}], {}, r"messages\[0\] is 'Hi'"),
        ([{"messages": str(TWO_TURNS)}], {}, "not JSON"),
        ([{"prompt": str(TWO_TURNS[:1]), "completion": "A"}], {}, "not JSON"),
        ([{"prompt": "a", "completion": None}], {}, "line 1: completion is empty"),
        ([{"prompt": "a", "completion": {"b": 1}}], {}, "must be text"),
        ([{"prompt": ASKED, "completion": "A"}], {}, "use_chat_template"),
        ([{"chosen": "a", "rejected": "b"}], {}, "has no prompt"),
        ([{"text": "a\ud83d"}], {}, "half of a character"),
        ([{"text": "a" * 2_000_001}], {}, "limit of 2,000,000 characters"),
        ([{"messages": TWO_TURNS * 501}], {}, "limit of 2,000 messages"),
        ([GOOD | {"tools": DEEP}], {}, "limit of 64 levels"),
        ([GOOD], {"max_length": 3}, "nothing to learn.*Raise max_length"),
        ([GOOD], {"template": None}, "needs a chat template, and model has none"),
        ([GOOD], {"template": STRICT}, "line 1: .*Roles must alternate"),
        ([GOOD], {"template": MOVING}, "rewrites the question"),
        ([GOOD], {"template": MUTE}, "leaves the answer out"),
        ([{"messages": []}] * 20, {}, r"line 10: .*\nThe rest of the file was not read"),
    ],
)
def test_a_bad_row_is_refused_by_its_place(rows, keys, message, tmp_path):
    with pytest.raises(InputError, match=rf"data\.jsonl(?s:.*){message}"):
        read(write_rows(tmp_path / "data.jsonl", rows), **keys)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b'prompt,completion\n"a\nb",c\nHi, you,A\n', "line 4 has more cells"),
        ("a.csv", b'prompt,completion\na,b\nc,"d\ne,f\n', "line 3 is not valid CSV"),
        ("a.csv", b"prompt,completion\na,b\nc\n", "line 3: completion is empty"),
        ("a.csv", b"prompt,completion,note\na,b,\nHi, you,A,\n", "line 3 has more cells"),
        ("a.csv", b"text,text\na,b\n", "two columns named 'text'"),
        ("a.csv", "text\ncafé\n".encode("cp1252"), "Save it as UTF-8"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b",}\n', "line 3, is not valid JSON"),
        ("a.parquet", b"text\na\n", "as Parquet"),
        ("a.xlsx", b"PK", "must end in"),
    ],
)
def test_a_bad_file_is_refused_by_its_cause(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read(tmp_path / name)


def test_the_example_data_is_what_its_script_writes(tmp_path):
    runpy.run_path(str(ORDERS / "generate.py"))["write_files"](tmp_path)
    files = list(tmp_path.iterdir())
    assert len(files) == 4
    for path in files:
        assert path.read_text() == (ORDERS / path.name).read_text()
