"""Find what would stop a run, on one process and without a GPU."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from hvtrain.errors import InputError
from hvtrain.uniter.commands.preflight import describe_data, describe_update, open_data
from hvtrain.uniter.commands.run_folder import RunFolder
from hvtrain.uniter.config.options import Options
from hvtrain.uniter.data.corpus import Shard
from hvtrain.uniter.tasks.base import Task
from hvtrain.uniter.tasks.registry import make_task


def check(options: Options, replicas: int = 1, with_data: bool = True) -> Iterator[str]:
    """Yield findings as they are made. At the end, raise all the problems as one InputError."""
    task = make_task(options, Shard(0, replicas))
    sizes = task.architecture
    yield (
        f"task {options.task}: {sizes.num_hidden_layers} layers of width {sizes.hidden_size}, "
        f"{options.num_train_steps:,} updates in {options.precision}"
    )
    if options.pipeline_stages > (layers := sizes.num_hidden_layers + 2):
        raise InputError(f"pipeline_stages can be at most {layers}, the model's pipeline layers.")
    yield from describe_update(task, replicas)
    if not with_data:
        return
    problems = _absent_databases(options)
    if not problems:
        try:
            yield from _check_data(task)
        except InputError as error:
            problems.append(str(error))
    folder = RunFolder(Path(options.output_dir))
    problems += _problem_of(task.build_model) + _problem_of(lambda: folder.require_usable(task))
    if problems:
        raise InputError("\n".join(problems))


def _problem_of(attempt: Callable[[], object]) -> list[str]:
    try:
        attempt()
    except InputError as error:
        return [str(error)]
    return []


def _absent_databases(options: Options) -> list[str]:
    """All of them at once, because on a new machine most are wrong together."""
    locations = dict.fromkeys(_database_paths(options.as_json()))
    absent = [location for location in locations if not Path(location).is_dir()]
    if not absent:
        return []
    remedy = "Correct the paths, or map container paths to local ones, as in --mount /txt=DIR."
    return [f"These databases are missing: {', '.join(absent)}. {remedy}"]


def _database_paths(value: Any, key: str = "") -> Iterator[str]:
    if isinstance(value, dict):
        for name, child in value.items():
            yield from _database_paths(child, name)
    elif isinstance(value, list):
        for child in value:
            yield from _database_paths(child, key)
    elif isinstance(value, str) and key.endswith(("db", "dbs", "img")):
        yield from filter(None, value.split(";"))


def _check_data(first: Task[Any]) -> Iterator[str]:
    replicas = first.databases.shard.replicas
    for replica in range(replicas):
        task = first
        if replica > 0:
            task = make_task(first.options, Shard(replica, replicas))
        data = open_data(task)
        # Training leaves this out, since it pages in the whole of each text database.
        for corpus in task.databases.corpora.values():
            if missing := corpus.texts.store.missing(corpus.ids):
                raise InputError(
                    f"{corpus.texts.folder} lacks {len(missing):,} records that its index lists, "
                    f"such as {missing[0]!r}. Build or copy it again."
                )
        if replica == 0:
            yield from describe_data(task, data)
