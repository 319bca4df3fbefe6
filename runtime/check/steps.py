"""What the check needs for a model with an optimizer: its gradients, which lie inside, and its state."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from onnx_autodiff.compiler.graph.graphs import OWN_PREFIX, defined
from onnx_autodiff.compiler.manifest import Manifest
from onnx_autodiff.runtime.check.inputs.user import fits
from onnx_autodiff.runtime.check.tape.values import Values, is_finite

# An input of the instrumented copy that multiplies the gradients on their way into the optimizer.
GAIN = f"{OWN_PREFIX}gain"


def gradient_names(manifest: Manifest) -> dict[str, str]:
    """Return, for each tensor, the name of the one that holds its analytic gradient."""
    return manifest.gradients | manifest.applied


def add_gain(graph: ir.Graph, manifest: Manifest) -> Values:
    """Add the input GAIN, by which the check reaches clipping and overflow. Return its default."""
    if manifest.update.get("accumulate") != 1:  # The state of a window serves as well.
        return {}
    values = {value.name: value for value in defined(graph)}
    graph.inputs.append(gain := ir.val(GAIN, ir.DataType.FLOAT, []))
    for name in manifest.applied.values():
        gradient = values.get(manifest.sparse.get(name, [name])[-1])
        if gradient is None or (producer := gradient.producer()) is None:
            continue
        readers, tape, stem = list(gradient.uses()), ir.tape.Tape(), f"{GAIN}/{name}"
        scaled = tape.op("Mul", [gradient, tape.op("CastLike", [gain, gradient])])
        for index, node in enumerate(tape.nodes):
            node.name = node.outputs[0].name = f"{stem}_{index}"
        scaled.name, gradient.name = gradient.name, stem
        producer.append(tape.nodes)
        for node, index in readers:
            node.replace_input_with(index, scaled)
    return {GAIN: np.array(1, np.float32)}


def densify_gradients(graph: ir.Graph, manifest: Manifest) -> None:
    """Add the dense form of each gradient that the model holds as rows."""
    values = {value.name: value for value in defined(graph)}
    for weight, name in manifest.applied.items():
        parts = [values.get(part) for part in (weight, *manifest.sparse.get(name, ()))]
        if name in values or len(parts) != 3 or None in parts:
            continue
        table, indices, rows = parts
        tape, stem = ir.tape.Tape(graph), f"{OWN_PREFIX}{name}/dense"
        column = tape.op("Unsqueeze", [indices, tape.op("Constant", [], {"value_ints": [1]})])
        spread = tape.op("Expand", [column, tape.op("Shape", [rows])])
        zeros = tape.op("ConstantOfShape", [tape.op("Shape", [table])])
        dense = tape.op("ScatterElements", [zeros, spread, rows], {"reduction": "add"})
        for index, node in enumerate(tape.nodes):
            node.name = node.outputs[0].name = f"{stem}_{index}"
        dense.name, dense.dtype = name, ir.DataType.FLOAT


def expose_gradients(graph: ir.Graph, manifest: Manifest) -> None:
    """Make outputs of the gradients, and of what else the update reads."""
    inner = {*manifest.applied.values(), *manifest.update.get("reached", {}).values()}
    inner.update(manifest.update.get("counts", ()))
    graph.outputs.extend([x for x in defined(graph) if x.name in inner and not x.is_graph_output()])


def starting_state(ports: Iterable[ir.Value], manifest: Manifest) -> Values:
    """Return zeros for those of `ports` that are the optimizer's own state."""
    state = {}
    for port in ports:
        if port.name in manifest.state and port.name not in manifest.applied and port.dtype is not None:
            shape = [size if isinstance(size, int) else 1 for size in port.shape or ()]
            may_be_loss_scale = not shape and port.dtype.is_floating_point()
            if manifest.update:
                may_be_loss_scale = port.name == manifest.update["scalars"].get("loss_scale")
            state[port.name] = (np.ones if may_be_loss_scale else np.zeros)(shape, port.dtype.numpy())
    return state


def fault_in_state(
    manifest: Manifest, ports: Iterable[ir.Value], written: Values, instrumented: Values
) -> str | None:
    """Return what is wrong with the next state in `written`, the outputs of the file itself, or None."""
    for port in ports:
        name = str(port.name)
        if name not in manifest.state:
            continue
        following = written[manifest.state[name]]
        if port.shape is not None and not fits(following.shape, port.shape):
            return f"The next value of '{name}' has shape {list(following.shape)}, and not {port.shape}."
        # An overflow in half precision may reach accumulated gradients, but never a weight.
        checked = following if name in manifest.applied else instrumented[manifest.state[name]]
        if not is_finite(checked) and is_moderate(manifest, instrumented):
            return f"The next value of '{name}' is not finite, although every gradient is."
    return None


def is_moderate(manifest: Manifest, outputs: Values) -> bool:
    """Return whether the loss and the squares of the gradients, which optimizers keep, are finite."""
    names = [manifest.loss, *manifest.applied.values()]
    return all(is_finite(np.asarray(np.square(outputs[name]))) for name in names if name in outputs)
