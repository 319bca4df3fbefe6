"""The flags that several commands share. Those that shape a model are named after the fields of Options."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import click

from onnx_autodiff.cli.views.console import Console
from onnx_autodiff.compiler.options import (
    BATCH_NORM_MODES,
    DROPOUT_MODES,
    MODES,
    PRECISIONS,
    QUANTIZED_MODES,
    ROUNDING_OPERATORS,
    STRATEGIES,
    TARGETS,
    TIES,
    WEIGHT_MODES,
    Options,
)

Command: TypeAlias = Callable[..., None]
Decorator: TypeAlias = Callable[[Command], Command]

# Whoever opens a file explains what is wrong with it, and that is no usage error.
PATH = click.Path(path_type=Path, readable=False)


# MODEL stays text, because a Path would spoil hf://, and TUNED, because it would lose its trailing slash.
model_argument = click.argument("model")
tuned_flag = click.option(
    "-o",
    "--output",
    metavar="TUNED",
    required=True,
    help="The tuned model: a file, or DIR/ for MODEL's layout.",
)


def _together(*decorators: Decorator) -> Decorator:
    return lambda command: functools.reduce(lambda inner, wrap: wrap(inner), reversed(decorators), command)


def _names(flag: str, text: str) -> Decorator:
    return click.option(flag, multiple=True, metavar="NAME", help=text)


def _choice(name: str, choices: tuple[str, ...], text: str, metavar: str | None = None) -> Decorator:
    default = getattr(Options, name)
    return click.option(
        f"--{name}",
        type=click.Choice(choices),
        metavar=metavar,
        default=default,
        show_default=True,
        help=text,
    )


sharing_flags = _together(
    click.option(
        "--tie", multiple=True, metavar="A=B|auto", help="Make the weight B the weight A, or its transpose."
    ),
    _names("--untie", "Split a weight that serves several layers into one for each."),
)

selection_flags = _together(
    _names("--wrt", "A tensor whose gradient is required.  [default: the weights, else the float inputs]"),
    _names("--of", "A tensor whose gradient is provided as a seed.  [default: the float outputs]"),
    _names("--freeze", "Take a tensor out of --wrt."),
    _names("--stop-gradient", "Let no gradient flow back through this tensor."),
    click.option("--allow-unused", is_flag=True, help="Give zeros for a tensor that no seed reaches."),
    sharing_flags,
)

mode_flags = _together(
    _choice("mode", MODES, f"What OUT computes: {', '.join(MODES)}.", "MODE"),
    click.option("--per-example", is_flag=True, help="Give each example's own derivatives."),
)

derivative_flags = _together(
    _choice("ties", TIES, "Who gets the gradient where a maximum or minimum is tied."),
    click.option(
        "--straight-through",
        multiple=True,
        type=click.Choice(ROUNDING_OPERATORS),
        metavar="OP",
        help="Pass the gradient unchanged through Floor, Ceil, Round or Sign.",
    ),
    click.option(
        "--gradient",
        multiple=True,
        metavar="NAME=FILE",
        help="Supply the backward graph of a function, an operator or a node. Also exact=false.",
    ),
)


def _load_operators(context: click.Context, _: click.Parameter, libraries: tuple[Path, ...]) -> None:
    if libraries:
        from onnx_autodiff.runtime.engine.ort import custom_operators

        context.with_resource(custom_operators(libraries))


custom_ops_flag = click.option(
    "--custom-ops",
    multiple=True,
    type=PATH,
    metavar="LIBRARY",
    expose_value=False,
    callback=_load_operators,
    help="Load onnxruntime operators from this shared library.",
)

adapter_flags = _together(
    _choice("quantized", QUANTIZED_MODES, "Whether integer weights stay, or train through float copies."),
    click.option(
        "--lora", metavar="rank=R[,...]", help="Train low-rank adapters alone. Also alpha=A and target=GLOB."
    ),
    click.option(
        "--new-head",
        metavar="N[,pool=P]",
        help="Replace the last linear layer, or add one, for N classes. P is mean, first or last.",
    ),
)

loss_flags = _together(
    click.option(
        "--loss", multiple=True, metavar="NAME|FILE", help="A loss, such as cross-entropy,of=logits or mse."
    ),
    click.option(
        "--teacher", metavar="MODEL", help="Match this model's outputs. Also temperature=T and scale=S."
    ),
)

step_flags = _together(
    loss_flags,
    click.option("--optimizer", metavar="NAME", help="Update the weights, such as with adamw,lr=1e-4."),
    click.option("--lr-scale", multiple=True, metavar="GLOB=F", help="Multiply the rate of some weights."),
    click.option("--clip-norm", type=float, metavar="X", help="Limit the norm of all gradients together."),
    click.option(
        "--accumulate", type=int, metavar="N", help="Update on every Nth run, as one large batch would."
    ),
    click.option(
        "--batch-norm", type=click.Choice(BATCH_NORM_MODES), help="Its mode.  [default: as exported]"
    ),
    click.option("--dropout", type=click.Choice(DROPOUT_MODES), help="Its mode.  [default: as exported]"),
)

cost_flags = _together(
    _choice(
        "stitch",
        STRATEGIES,
        f"How a backward graph gets forward values: {', '.join(STRATEGIES)}.",
        "STRATEGY",
    ),
    _choice("precision", PRECISIONS, "Run products by frozen weights in int8, or all products in float16."),
    _choice("tune", TARGETS, "What to make the graph fast for. Either runs anywhere."),
    click.option(
        "--memory-budget",
        type=float,
        metavar="F",
        help="Keep this fraction of the saved bytes; recompute the rest.",
    ),
    _names("--save", "Save this forward value, whatever the strategy."),
    _names("--recompute", "Recompute this forward value, whatever the strategy."),
)

layout_flags = _together(
    _choice(
        "weights", WEIGHT_MODES, "With 'inputs', weights must be fed; their values go to OUT.safetensors."
    ),
    cost_flags,
)

check_flags = _together(
    click.option(
        "--inputs", type=PATH, metavar="FILE.npz", help="Check on these inputs, not on synthetic ones."
    ),
    click.option("--strict", is_flag=True, help="Let an inconclusive check fail."),
    custom_ops_flag,
)

adapter_file_flags = _together(
    click.option("--adapter", type=PATH, metavar="DIR", help="Take the adapters of this PEFT folder."),
    click.option(
        "--save-adapter",
        type=PATH,
        metavar="DIR",
        help="Also write the adapters alone, for PEFT, or as a FILE.onnx_adapter.",
    ),
    click.option(
        "--merge", is_flag=True, help="Fold adapters into quantized weights too, which rounds them."
    ),
)

processor_flag = click.option(
    "--processor",
    metavar="DIR",
    help="Where the tokenizer and config.json lie, if not with MODEL. Also hf://.",
)

data_flags = _together(
    click.option("--data", metavar="FILE", required=True, help="A table, folders of pictures, or arrays."),
    click.option("--column", multiple=True, metavar="ROLE=NAME", help="A column's role, such as text=body."),
    click.option("--encoding", metavar="NAME", help="Of a table, such as cp1252.  [default: utf-8]"),
    processor_flag,
    click.option(
        "--max-length", type=int, metavar="N", help="Cut texts to N tokens.  [default: the model's]"
    ),
    click.option("--set", multiple=True, metavar="INPUT=VALUE", help="Feed a constant to an input."),
    click.option(
        "--batch-size", type=int, metavar="N", help="Examples a step.  [default: 32; 8 to generate]"
    ),
)

engine_flags = _together(
    click.option(
        "--provider",
        metavar="NAME",
        help="The execution provider, with any device_id=N or key=value.  [default: cpu]",
    ),
    click.option(
        "--threads", type=int, metavar="N", help="How many to use.  [default: onnxruntime's choice]"
    ),
    custom_ops_flag,
)


def with_console(command: Command) -> Command:
    """Add the flags that every command has, and hand it a `console` that obeys them."""

    @click.option("--json", "as_json", is_flag=True, help="Print one JSON object on standard output.")
    @click.option("-q", "--quiet", is_flag=True, help="Keep standard error to warnings and errors.")
    @click.option("--debug", is_flag=True, expose_value=False, help="Show a traceback with an error.")
    @functools.wraps(command)
    def run(*, as_json: bool, quiet: bool, **others: Any) -> None:
        command(console=Console(as_json, quiet), **others)

    return run
