"""The one inference loop, for every task that has result files."""

import logging
import tempfile
from contextlib import closing
from pathlib import Path

import hvtrain
from hvtrain.errors import InputError
from hvtrain.uniter.commands import runner
from hvtrain.uniter.commands.preflight import make_assembler, try_evaluation
from hvtrain.uniter.commands.ranks import join_job
from hvtrain.uniter.config.inference import Inference
from hvtrain.uniter.data.corpus import Shard
from hvtrain.uniter.tasks.referring import score_line
from hvtrain.uniter.tasks.registry import make_task

logger = logging.getLogger(__name__)


def infer(inference: Inference) -> list[dict[str, float]]:
    """Write the result files. On rank 0, return each database's scalars, where it has labels."""
    options = inference.options
    tmp_file = inference.request.tmp_file
    job = join_job(options)
    with job.mesh.world.together():  # so that a refusal on one rank ends them all
        task = make_task(options, Shard(job.replica, job.replicas))
        sources = task.inference_sources(inference)
        try_evaluation(task, sources)
        model = task.build_model(for_training=False)
        if job.rank == 0:
            _require_writable(inference.output_dir)
            if tmp_file:
                _append(Path(tmp_file), "")  # fails now rather than after the work
    pipe = runner.build_pipeline(model, options)
    trainer = hvtrain.Trainer(
        pipe,
        None,
        sources[0].objective.loss,
        # The same half-precision model as O2, without master weights that nothing would update.
        opt_level="O3" if options.precision == "O2" else options.precision,
        trace=options.trace,
        timeout=options.chosen_timeout,
    )
    found = []
    means = []
    with closing(make_assembler(task, sources)) as assembler:
        for source in sources:
            outcome = runner.evaluate(job, trainer, options, assembler, source)
            with job.mesh.world.together():  # only rank 0 writes, but all must stop if it fails
                if job.rank == 0:
                    path = task.write_inference(outcome, inference)
                    found.append(task.scalars(outcome))
                    means.append(outcome.means)
                    logger.info("wrote %s; %s", path, task.headline(outcome, found[-1]))
    with job.mesh.world.together():  # likewise
        if tmp_file and job.rank == 0:
            _append(Path(tmp_file), score_line([mean["acc"] for mean in means], inference))
    return found


def _append(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a", encoding="utf-8", errors="surrogateescape") as file:
            file.write(text)
    except OSError as error:
        raise InputError(
            f"Cannot add to --tmp_file {path}: {error.strerror}. Name a writable file."
        ) from None


def _require_writable(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(
            f"Cannot write results to {folder}: {error.strerror}. Name a writable --output_dir, "
            "and the run's folder as --train_dir."
        ) from None
