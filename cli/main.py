"""The `autodiff` command: picks a subcommand, and turns every failure into a message and an exit status.

The commands import the compiler only when they run, so that `--help` answers at once.
"""

from __future__ import annotations

import logging
import os
import sys
import traceback
from collections.abc import Sequence

import click

from onnx_autodiff.cli.commands.check import check_command
from onnx_autodiff.cli.commands.compile import compile_command
from onnx_autodiff.cli.commands.evaluate import evaluate_command
from onnx_autodiff.cli.commands.export import export_command
from onnx_autodiff.cli.commands.inspect import inspect_command
from onnx_autodiff.cli.commands.ops import ops_command
from onnx_autodiff.cli.commands.train import train_command
from onnx_autodiff.cli.views.console import Console
from onnx_autodiff.compiler.errors import AutodiffError, CheckFailed, Stopped, UsageError
from onnx_autodiff.compiler.messages import did_you_mean, near_names, optimizer_advice
from onnx_autodiff.runtime.ranks.base import Failure, Ranks
from onnx_autodiff.runtime.ranks.launcher import join_job

CANNOT_HANDLE, WRONG_USAGE, CHECK_FAILED, INTERRUPTED = 1, 2, 3, 130
_HELP = ("-h", "--help")
_REPORTING_FLAGS = ("--json", "--debug", "--quiet", "-q")


def _first_word(words: Sequence[str]) -> str | None:
    return next((word for word in words if word not in _REPORTING_FLAGS), None)


class _CompileByDefault(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        first = _first_word(args)
        if first is None or first in (*_HELP, "--version"):
            return super().parse_args(ctx, args)
        if first in self.commands:
            args.remove(first)
            return super().parse_args(ctx, [first, *args])
        if not os.path.lexists(first) and (near := near_names(first, self.commands, cutoff=0.7)):
            ctx.fail(f"'{first}' is neither a file nor a command. {did_you_mean(near)}")
        return super().parse_args(ctx, ["compile", *args])

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


@click.group(
    cls=_CompileByDefault,
    commands=[
        train_command,
        evaluate_command,
        export_command,
        compile_command,
        check_command,
        inspect_command,
        ops_command,
    ],
    context_settings={"help_option_names": list(_HELP), "max_content_width": 110},
    subcommand_metavar="[COMMAND] ARGS...",
)
@click.version_option(package_name="onnx-autodiff", message="%(package)s %(version)s")
def autodiff() -> None:
    """Fine-tune an ONNX model, or compile it into a training model that stock onnxruntime runs.

    \b
        autodiff train hf://Xenova/all-MiniLM-L6-v2 --data intents.csv -o tuned/
        autodiff model.onnx -o train.onnx

    `autodiff COMMAND --help` lists a command's flags. The default command is compile.

    Exit status: 0 done, 1 the input cannot be handled, 2 wrong usage, 3 the numerical check failed.
    """


def main(arguments: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if arguments is None else arguments)
    # It logs what it finds odd in a file. What matters among that is reported as an error.
    logging.getLogger("onnx_ir").setLevel(logging.CRITICAL)
    ranks = Ranks()
    try:
        if _first_word(words) == "train":  # Before parsing, so that a usage error is reported once.
            ranks = join_job()
        autodiff.main(words, "autodiff", standalone_mode=False, windows_expand_args=False, obj=ranks)
        ranks.finish()
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return WRONG_USAGE
    except (Exception, KeyboardInterrupt) as error:
        # Read from the words themselves, because parsing them may be what failed.
        if "--debug" in words:
            traceback.print_exc()
        console = Console(as_json="--json" in words)
        details = {"check": error.report} if isinstance(error, CheckFailed) else {}
        return ranks.fail(
            Failure(*_explain(error)), lambda x: console.fail(x.message, {"exit_status": x.status} | details)
        )
    return 0


def _advice_on_option(error: click.NoSuchOption) -> str | None:
    takes_optimizer = error.ctx is not None and any(x.name == "optimizer" for x in error.ctx.command.params)
    return optimizer_advice(error.option_name) if takes_optimizer else None


def _explain(error: BaseException) -> tuple[int, str]:
    match error:
        case click.NoSuchOption() if advice := _advice_on_option(error):
            return WRONG_USAGE, f"There is no option {error.option_name}. {advice}"
        case click.UsageError():
            command = error.ctx.command_path if error.ctx else "autodiff"
            return WRONG_USAGE, f"{error.format_message()}\nSee `{command} --help`."
        case click.Abort() | KeyboardInterrupt():
            return INTERRUPTED, "Interrupted."
        case Stopped():
            return 128 + error.signal, str(error)
        case UsageError():
            return WRONG_USAGE, str(error)
        case CheckFailed():
            return CHECK_FAILED, str(error)
        case AutodiffError():
            return CANNOT_HANDLE, str(error)
        case MemoryError():
            return CANNOT_HANDLE, "Out of memory. Allow the process more, or try --no-check."
    return CANNOT_HANDLE, (
        f"Unexpected {type(error).__name__}: {error}\n"
        "This is a bug in onnx-autodiff. Run again with --debug for a traceback to report."
    )
