"""The table of commands, and their exit codes."""

import sys

import typer

from hvtrain.cli import configs, prepare, uniter
from hvtrain.cli.doctor import doctor
from hvtrain.cli.install_horovod import install_horovod
from hvtrain.cli.plan import plan
from hvtrain.cli.report import report
from hvtrain.cli.restart import restart
from hvtrain.cli.terminal import say
from hvtrain.errors import InputError, TrainingFault

EXIT_TRAINING_FAULT = 1
EXIT_BAD_INPUT = 2

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (configs.train, configs.check, plan, uniter.demo):
    app.command(context_settings=configs.TAKES_CONFIG_KEYS, epilog=configs.PIPELINE_FLAGS)(command)
app.command(context_settings=configs.TAKES_CONFIG_KEYS)(uniter.infer)
app.add_typer(prepare.app, name="prepare")
app.command()(report)
app.command()(restart)
app.command()(doctor)
app.command("install-horovod")(install_horovod)


@app.callback()
def _describe() -> None:
    """Train PyTorch models that are split across GPUs, and learn where a fault was born."""


def main() -> None:
    try:
        app(prog_name="hvtrain")
    except InputError as error:
        say(f"hvtrain: {error}", is_error=True)
        sys.exit(EXIT_BAD_INPUT)
    except TrainingFault as fault:
        say(f"hvtrain: {fault}", is_error=True)
        sys.exit(EXIT_TRAINING_FAULT)
