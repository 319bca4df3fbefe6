"""Ties weights that an exporter copied apart, and splits those that it merged."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Sequence

import onnx_ir as ir

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.graph.graphs import Names, UnionFind, is_op, prepend, release_outputs, remove
from onnx_autodiff.compiler.options import Options
from onnx_autodiff.passes.adapt.copies import (
    Copies,
    embedding_copies,
    find_copies,
    float_initializers,
    is_table,
    orientation,
)
from onnx_autodiff.passes.base.compiled import TyingCandidates
from onnx_autodiff.passes.base.results import Origin, Sharing
from onnx_autodiff.passes.normalise.normal_form import gather_weights
from onnx_autodiff.passes.weights.aliases import find_aliases, name_for_input
from onnx_autodiff.passes.weights.names import Matcher, NoMatch
from onnx_autodiff.passes.weights.roles import KERNEL, reads_only_shape, roles_of

Layer = list[tuple[ir.Node, int]]


def find_tying_candidates(model: ir.Model, wrt: Sequence[ir.Value], sharing: Sharing) -> TyingCandidates:
    """Return the trained weights that an exporter may have copied apart or merged."""
    # In a training model the backward graph reads each weight again.
    if "autodiff" in model.metadata_props:
        return TyingCandidates()
    trained = {value.name or "": value for value in wrt if value.is_initializer()}
    meant = {tie.original for tie in sharing.tied.values()}.union(*sharing.untied.items())
    copies = find_copies(model, lambda value: value.name in trained)
    return TyingCandidates(
        copies={
            copy.name or "": Origin(original.name or "", transposed)
            for copy, (original, transposed) in copies.items()
            if (copy.name in trained or original.name in trained) and copy.name not in meant
        },
        shared={
            name: count
            for name, value in trained.items()
            if name not in meant and (count := len(_layers(value))) > 1 and not _is_tied_table(model, value)
        },
    )


def share_as_asked(model: ir.Model, options: Options) -> Sharing:
    """Tie and untie the weights that `options` name, and return what was done."""
    # A new head takes the place of the table's copy.
    embeddings = options.tie_embeddings and options.new_head is None
    return tie_and_untie(model, options.tie, options.untie, embeddings=embeddings)


def tie_and_untie(
    model: ir.Model, tie: Sequence[str] = (), untie: Sequence[str] = (), *, embeddings: bool = False
) -> Sharing:
    """Return what was tied and split, at any opset. The model keeps its results and its names."""
    done = Sharing()
    if not (tie or untie or embeddings):
        return done
    gather_weights(model)
    aliases, names, node_names = find_aliases(model), Names.of_values(model), Names.of_nodes(model)
    weights = Matcher(float_initializers(model), aliases)
    copies = embedding_copies(model) if embeddings else {}
    if declined := [pattern for pattern in untie if _names_only(pattern, weights, copies)]:
        copies, untie = {}, [pattern for pattern in untie if pattern not in declined]
    ties = _chosen_ties(model, tie, weights, copies)
    tied = {*ties, *(original for original, _ in ties.values())}
    # Names are read from a layer's other weights, so all are chosen before any weight changes.
    splits = {weight: _split(weight, names) for weight in _chosen_splits(model, untie, aliases, tied)}
    for copy, (original, transposed) in ties.items():
        _compute_from(model.graph, copy, original, transposed, node_names)
        done.tied[copy.name or ""] = Origin(original.name or "", transposed)
    for weight, layers in splits.items():
        for name, layer in layers.items():
            _give_own_weight(model.graph, weight, layer, name)
            done.untied[name] = weight.name or ""
    return done


def _names_only(pattern: str, weights: Matcher, copies: Copies) -> bool:
    """Whether `pattern` stands for these copies or their originals, and for nothing else."""
    try:
        return {*copies, *(x for x, _ in copies.values())}.issuperset(weights.match("--untie", pattern))
    except NoMatch:
        return False


def _chosen_ties(model: ir.Model, entries: Sequence[str], weights: Matcher, known: Copies) -> Copies:
    pairs = [_pair(entry, weights) for entry in entries if entry != "auto"]
    found = (find_copies(model) if "auto" in entries else {}) | known
    groups, copies = UnionFind[ir.Value](), []
    root = groups.find
    for original, copy in [*pairs, *((original, copy) for copy, (original, _) in found.items())]:
        if root(original) is not root(copy):
            copies.append(root(copy))
            groups.join(copy, original)
    return {
        copy: found[copy] if copy in found and found[copy][0] is root(copy) else _verified(root(copy), copy)
        for copy in copies
    }


def _pair(entry: str, weights: Matcher) -> tuple[ir.Value, ir.Value]:
    sides = [weights.match("--tie", side) for side in entry.split("=", 1)]
    if any(len(side) > 1 for side in sides) or sides[0] == sides[1]:
        raise AutodiffError(f"--tie '{entry}' must name two different weights, one on each side.")
    return sides[0][0], sides[1][0]


def _verified(original: ir.Value, copy: ir.Value) -> tuple[ir.Value, bool]:
    transposed = orientation(original, copy)
    if transposed is None:
        raise AutodiffError(
            f"--tie cannot make one weight of '{original.name}' {original.shape} and '{copy.name}' "
            f"{copy.shape}: their values differ, also when transposed. `autodiff inspect` lists the copies."
        )
    return original, transposed


def _compute_from(
    graph: ir.Graph, copy: ir.Value, original: ir.Value, transposed: bool, node_names: Names
) -> None:
    if copy.is_graph_input():
        graph.inputs.remove(copy)
    graph.initializers.pop(copy.name or "")
    copy.const_value = None
    op_type, attributes = ("Transpose", [ir.AttrInt64s("perm", [1, 0])]) if transposed else ("Identity", [])
    name = node_names.fresh(f"tie_{copy.name}")
    prepend(graph, [ir.Node("", op_type, [original], attributes, outputs=[copy], name=name)])


def _chosen_splits(
    model: ir.Model, patterns: Iterable[str], aliases: dict[str, str], tied: Collection[ir.Value]
) -> list[ir.Value]:
    weights = float_initializers(model)
    # A merged weight also answers to the names of the parameters that it stands for.
    owners = {weight: weight for weight in weights}
    owners |= {node.outputs[0]: x for x in weights for node in x.consumers() if _is_stand_in(node)}
    shared = {x for x in weights if x not in tied and x.shape and len(_layers(x)) > 1}
    matcher, chosen = Matcher(owners, aliases), []
    for pattern in patterns:
        found = [owners[value] for value in matcher.match("--untie", pattern, owners)]
        if not matcher.is_exact(pattern):
            found = [weight for weight in found if not _is_tied_table(model, weight)]
        if shared.isdisjoint(found):
            raise AutodiffError(
                f"--untie '{pattern}' matches no weight that serves several layers and can be split. "
                "`autodiff inspect` lists them."
            )
        chosen += [weight for weight in found if weight in shared]
    return list(dict.fromkeys(chosen))


def _is_tied_table(model: ir.Model, weight: ir.Value) -> bool:
    """An embedding that is also an output layer was meant to be."""
    return is_table(weight) and KERNEL in roles_of(weight, model.functions)


def _layers(weight: ir.Value) -> list[Layer]:
    """The uses of a weight, grouped by layer."""
    layers: dict[Hashable, Layer] = defaultdict(list)
    for node, index in weight.uses():
        if is_op(node, "Slice", "Split") or _picks_a_fixed_part(node):
            layers["parts of a packed weight"].append((node, index))
        elif not reads_only_shape(node, index):
            # One norm may have its scale merged with its variance, but w * w is one use.
            layers[node if is_op(node, "Mul", "MatMul") else (node, index)].append((node, index))
    return list(layers.values())


def _picks_a_fixed_part(node: ir.Node) -> bool:
    indices = node.inputs[1] if is_op(node, "Gather") else None
    return indices is not None and (indices.is_initializer() or is_op(indices.producer(), "Constant"))


def _is_stand_in(node: ir.Node) -> bool:
    """TorchScript's exporter leaves an Identity for each parameter that it merged, under that one's name."""
    return is_op(node, "Identity") and not node.outputs[0].is_graph_output()


def _split(weight: ir.Value, names: Names) -> dict[str, Layer]:
    """Each layer under the name of its new weight, apart from the layer that keeps `weight`."""
    layers = [(layer, _is_stand_in(layer[0][0]), name_for_input(*layer[0])) for layer in _layers(weight)]
    layers.sort(key=lambda entry: (entry[1], entry[2] != weight.name))
    return {
        (layer[0][0].outputs[0].name or "") if stands_in else names.fresh(wanted or weight.name or ""): layer
        for layer, stands_in, wanted in layers[1:]
    }


def _give_own_weight(graph: ir.Graph, weight: ir.Value, layer: Layer, name: str) -> None:
    if _is_stand_in(first := layer[0][0]):
        (own,) = release_outputs(first)
        remove(first)
    else:
        own = ir.Value(name=name)
        for node, index in layer:
            node.replace_input_with(index, own)
    assert weight.const_value is not None
    tensor = _renamed(weight.const_value, name)
    own.const_value, own.dtype, own.shape = tensor, tensor.dtype, ir.Shape(tensor.shape.numpy())
    graph.register_initializer(own)
    if weight.is_graph_input():  # Before IR version 4, every initializer must be.
        graph.inputs.append(own)


def _renamed(tensor: ir.TensorProtocol, name: str) -> ir.TensorProtocol:
    if not isinstance(tensor, ir.ExternalTensor):
        return ir.Tensor(tensor.numpy(), tensor.dtype, name=name)
    location = tensor.location, tensor.offset, tensor.length
    return ir.ExternalTensor(*location, tensor.dtype, shape=tensor.shape, name=name, base_dir=tensor.base_dir)
