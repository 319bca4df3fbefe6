"""What the check needs for a model with an optimizer: its gradients, which lie inside, and its state."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from onnx_autodiff.compiler.graphs import OWN_PREFIX, defined
from onnx_autodiff.compiler.manifest import Manifest
from onnx_autodiff.runtime.numerics.arrays import Values, is_finite
from onnx_autodiff.runtime.numerics.given import fits


def claims(manifest: Manifest) -> dict[str, str]:
    """For each tensor, the one that is said to hold its gradient."""
    return manifest.gradients | manifest.applied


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
    inner = set(manifest.applied.values())
    graph.outputs.extend([x for x in defined(graph) if x.name in inner and not x.is_graph_output()])


def starting_state(ports: Iterable[ir.Value], manifest: Manifest) -> Values:
    """Zeros for those of `ports` that are the optimizer's own state."""
    state = {}
    for port in ports:
        if port.name in manifest.state and port.name not in manifest.applied and port.dtype is not None:
            shape = [size if isinstance(size, int) else 1 for size in port.shape or ()]
            may_be_loss_scale = not shape and port.dtype.is_floating_point()
            state[port.name] = (np.ones if may_be_loss_scale else np.zeros)(shape, port.dtype.numpy())
    return state


def fault_in_state(
    manifest: Manifest, ports: Iterable[ir.Value], written: Values, twin: Values
) -> str | None:
    """What is wrong with the state in `written`, the outputs of the file, which the `twin` computed too."""
    for port in ports:
        name = str(port.name)
        if name not in manifest.state:
            continue
        following = written[manifest.state[name]]
        if port.shape is not None and not fits(following.shape, port.shape):
            return f"The next value of '{name}' has shape {list(following.shape)}, and not {port.shape}."
        # An overflow in half precision may reach accumulated gradients, but never a weight.
        checked = following if name in manifest.applied else twin[manifest.state[name]]
        if not is_finite(checked) and _is_moderate(manifest, twin):
            return f"The next value of '{name}' is not finite, although every gradient is."
    return None


def _is_moderate(manifest: Manifest, outputs: Values) -> bool:
    """Whether the loss and the squares of the gradients, which optimizers keep, are finite."""
    names = [manifest.loss, *manifest.applied.values()]
    return all(is_finite(np.asarray(np.square(outputs[name]))) for name in names if name in outputs)
