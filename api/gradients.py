"""The command `compile`, as a function."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from os import PathLike

import onnx

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.files.load import Model, load_model
from onnx_autodiff.compiler.files.save import to_proto
from onnx_autodiff.compiler.gc_pause import collector_paused
from onnx_autodiff.compiler.hub.companions import with_tied_embeddings
from onnx_autodiff.compiler.hub.location import locate
from onnx_autodiff.compiler.options import Options
from onnx_autodiff.passes.base.compiled import Compiled
from onnx_autodiff.passes.pipeline import compile_source

Repeatable = str | Sequence[str] | None


def differentiate(
    model: Model,
    *,
    wrt: Repeatable = None,
    of: Repeatable = None,
    freeze: Repeatable = None,
    stop_gradient: Repeatable = None,
    allow_unused: bool = False,
    tie: Repeatable = None,
    untie: Repeatable = None,
    ties: str = "split",
    straight_through: Repeatable = None,
    weights: str = "initializers",
    stitch: str = "safe-add-fwd-outputs",
    save: Repeatable = None,
    recompute: Repeatable = None,
    gradient: Repeatable | Mapping[str, Model] = None,
    loss: Repeatable = None,
    optimizer: str | None = None,
    clip_norm: float | None = None,
    accumulate: int = 1,
    lr_scale: Repeatable | Mapping[str, float] = None,
    lora: str | None = None,
    new_head: int | str | None = None,
    batch_norm: str | None = None,
    dropout: str | None = None,
    tune: str = "cpu",
    memory_budget: float | None = None,
    quantized: str = "frozen",
    teacher: str | PathLike[str] | None = None,
    precision: str = "float32",
    mode: str = "reverse",
    per_example: bool = False,
    expose: Repeatable = None,
) -> onnx.ModelProto:
    """Compile a model into a training model, or into one that gives other derivatives.

    The keywords are the command's flags, and a repeatable one takes a string or a list. A NAME is a tensor's
    name, its alias, or a glob. This does not run the numerical check; `check` does.

    Args:
        model: A ModelProto, which is left as it is, or an .onnx file, a model's folder or `hf://OWNER/REPO`.
        wrt: NAMEs whose gradients are required. By default the trainable weights, or else the float inputs.
        of: NAMEs whose gradients are provided as seeds. By default the float outputs.
        freeze: NAMEs to take out of `wrt`.
        stop_gradient: NAMEs through which no gradient flows back.
        allow_unused: Give zeros, and no error, for a tensor that no seed reaches.
        tie: "A=B" makes the weight B the weight A, or its transpose. "auto" ties all copies.
        untie: NAMEs of weights to split into one for each layer that reads them.
        ties: Who gets the gradient of a tied maximum: "split", "all" or "first".
        straight_through: Rounding operators that pass the gradient on, such as "Round".
        weights: "initializers", or "inputs" for a runtime that cannot override those.
        stitch: How a backward graph gets the forward values that it reads.
        save: NAMEs to save, whatever `stitch` says.
        recompute: NAMEs to recompute, whatever `stitch` says.
        gradient: The backward graphs of functions or operators, by "DOMAIN::NAME", or of single nodes.
            ",exact=false" after the file or the name marks one that is not the true derivative.
        loss: "NAME[,key=value...]" or an .onnx file. It replaces the seeds by a target.
        optimizer: "NAME[,key=value...]". It replaces the gradients by the next state.
        clip_norm: The largest norm of all gradients together.
        accumulate: Update on every Nth run.
        lr_scale: "NAME=F", or a dict: factors on the learning rate of some weights.
        lora: "rank=R,alpha=A[,target=GLOB]" trains low-rank adapters alone.
        new_head: N or "N,pool=mean|first|last" replaces the last linear layer, or adds one, for N classes.
        batch_norm: "frozen" or "train". By default as exported.
        dropout: "on" or "off". By default as exported.
        tune: "cpu" or "gpu": what to make the graph fast for.
        memory_budget: The fraction of the saved bytes to keep. The rest is recomputed.
        quantized: "frozen", or "train" for integer weights to train through float copies.
        teacher: "MODEL[,temperature=T,scale=S]" adds the distance to that model's outputs to the loss.
        precision: "float32", "int8" for the products by frozen weights, or "float16" for all products.
        mode: "reverse" for gradients, "forward" for tangents, "jacobian", "hvp" or "hessian".
        per_example: Give the derivatives of each example along axis 0 of the inputs, as a batch of one.
            The model is run on a few, with a warning if they affect each other.
        expose: NAMEs of inner tensors to return as outputs too.

    Returns:
        The training model. The JSON in its `metadata_props["autodiff"]` names its inputs and outputs.

    Raises:
        AutodiffError: The model or a keyword cannot be handled.

    Example:
        >>> step = differentiate("model.onnx", loss="cross-entropy", optimizer="adamw,lr=1e-4")
        >>> Trainer(step).step({"x": x, "logits_target": labels})["loss"]
    """
    keywords = {name: value for name, value in locals().items() if name != "model"}
    options = Options.parse(**keywords)
    if isinstance(model, str | PathLike):
        location = locate(model)
        model, options = location.file, with_tied_embeddings(options, location)
    with collector_paused():
        compiled = compile_source(load_model(model), options)
    for message in *compiled.warnings, *(_mixing_warnings(compiled) if per_example else ()):
        warnings.warn(message, stacklevel=2)
    return to_proto(compiled.model)


def _mixing_warnings(compiled: Compiled) -> list[str]:
    """What the command refuses is only a warning here, so that there is a way round a false alarm."""
    from onnx_autodiff.runtime.check.check import refuse_mixing  # Nothing else here needs onnxruntime.

    try:
        return refuse_mixing(compiled, None)
    except AutodiffError as mixing:
        return [str(mixing)]
