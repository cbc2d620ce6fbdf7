"""`hvtrain prepare`: a subcommand for each kind of input."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from hvtrain.cli.extras import require_extra
from hvtrain.cli.terminal import say
from hvtrain.errors import InputError
from hvtrain.files import write_json
from hvtrain.uniter.prepare import annotations as formats
from hvtrain.uniter.prepare import vqa as vqa_format

app = typer.Typer(no_args_is_help=True, help="Build UNITER's text and image databases.")

_DATABASE_MODULES = ("pydantic", "lmdb", "lz4", "msgpack")
_BERT = "google-bert/bert-base-cased"

Source = Annotated[Path, typer.Argument(metavar="FILE", show_default=False)]
Output = Annotated[Path, typer.Option(help="A new or empty folder for the database.")]
Tokenizer = Annotated[str, typer.Option(help="A Hugging Face name, or a folder.")]
_IMAGE_NAME = typer.Option("--image_name", help="An image's feature file, as in '{id:012}.npz'.")


@app.command()
def vqa(
    questions: Source,
    output: Output,
    annotations: Annotated[Path | None, typer.Option(help="The answers, if known.")] = None,
    ans2label: Annotated[Path | None, typer.Option(help="Number the answers as this does.")] = None,
    top_answers: Annotated[
        int | None, typer.Option("--top_answers", min=1, help="Or number this many commonest.")
    ] = None,
    image_name: Annotated[str | None, _IMAGE_NAME] = None,
    tokenizer: Tokenizer = _BERT,
) -> None:
    """A text database from a questions file in VQA v2's JSON format."""
    # There is no default, because splits that each numbered their own answers would disagree.
    if bool(annotations) != bool(ans2label or top_answers) or (ans2label and top_answers):
        raise InputError(
            "--annotations goes with exactly one of --top_answers N, for the training split, and "
            "--ans2label TRAINING_DB/ans2label.json, for the others."
        )
    votes = None
    if annotations:
        votes = vqa_format.read_votes(annotations)
    labels = {}
    if ans2label:
        labels = vqa_format.read_labels(ans2label)
    if votes is not None and top_answers:
        labels = vqa_format.commonest_answers(votes, top_answers)
    texts = vqa_format.read_questions(questions, image_name, votes, labels)
    _build(output, questions, texts, tokenizer)
    if labels:
        write_json(output / "ans2label.json", labels)
        say(f"{output / 'ans2label.json'} numbers {len(labels):,} answers")


@app.command()
def nlvr2(statements: Source, output: Output, tokenizer: Tokenizer = _BERT) -> None:
    """A text database from NLVR2's JSON Lines."""
    _build(output, statements, formats.read_nlvr2(statements), tokenizer)


@app.command()
def ve(
    hypotheses: Source,
    output: Output,
    image_name: Annotated[str, _IMAGE_NAME] = "flickr30k_{id:012}.npz",
    tokenizer: Tokenizer = _BERT,
) -> None:
    """A text database from SNLI-VE's JSON Lines."""
    _build(output, hypotheses, formats.read_snli_ve(hypotheses, image_name), tokenizer)


@app.command()
def captions(source: Source, output: Output, tokenizer: Tokenizer = _BERT) -> None:
    """A text database from COCO's captions JSON, or JSON Lines with `image` and `caption`."""
    _build(output, source, formats.read_captions(source), tokenizer)


@app.command()
def images(
    folders: Annotated[list[Path], typer.Argument(metavar="FOLDER...", show_default=False)],
    output: Output,
    conf_th: Annotated[float, typer.Option("--conf_th", help="-1 keeps --num_bb regions.")] = 0.2,
    max_bb: Annotated[int, typer.Option("--max_bb", min=1)] = 100,
    min_bb: Annotated[int, typer.Option("--min_bb", min=1)] = 10,
    num_bb: Annotated[int, typer.Option("--num_bb", min=1)] = 36,
    compressed_db: Annotated[bool, typer.Option("--compressed_db")] = False,
) -> None:
    """An image database from .npz features. Train with the same values of these flags."""
    require_extra("uniter", *_DATABASE_MODULES)
    from hvtrain.uniter.data.image_db import RegionRule
    from hvtrain.uniter.prepare.images import build_image_db

    rule = RegionRule(conf_th, max_bb, min_bb, num_bb, compressed_db)
    say(*build_image_db(output, folders, rule))


def _build(output: Path, source: Path, texts: Iterable[formats.Text], tokenizer: str) -> None:
    require_extra("prepare", *_DATABASE_MODULES, "transformers")
    from hvtrain.uniter.prepare.texts import build_text_db

    say(*build_text_db(output, source, texts, tokenizer))
