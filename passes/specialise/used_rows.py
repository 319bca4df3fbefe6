"""Cuts a trained embedding table to the ids that a job's data holds.

Precondition: only lookups of those ids read the table, and the optimizer does nothing to a row without a
gradient but decay it. One more row, of ones, is never looked up, and so keeps the product of that decay.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.context import Context
from onnx_autodiff.compiler.build.expr import FLOAT, Builder
from onnx_autodiff.compiler.graph.graphs import is_op, operands
from onnx_autodiff.compiler.graph.op_sets import IN_ORDER, source_through
from onnx_autodiff.compiler.limits import MAX_CONSTANT_ELEMENTS
from onnx_autodiff.passes.base.results import CutTable, Selection
from onnx_autodiff.passes.base.storage import set_values, values_of
from onnx_autodiff.training.optimizers.update import Recipe

# A smaller table costs too little.
_FEWEST_ROWS = 256


def cut_tables(context: Context, selection: Selection) -> list[CutTable]:
    options, feeding = context.options, context.options.feeding
    if feeding is None or feeding.ids is None or not _only_decays(Recipe.parse(str(options.optimizer))):
        return []
    ids, cuts = np.array(feeding.ids), []
    for table in selection.wrt:
        tensor = table.const_value
        if tensor is None or tensor.dtype != FLOAT or len(tensor.shape) != 2 or table.is_graph_output():
            continue
        length, width = tensor.shape.numpy()
        is_looked_up = all(_looks_up(node, index, feeding.tokens) for node, index in table.uses())
        if not is_looked_up or not max(2 * len(ids), _FEWEST_ROWS) <= length <= MAX_CONSTANT_ELEMENTS:
            continue
        cuts.append(CutTable(str(table.name), tensor, ids))
        set_values(table, np.concatenate([values_of(table)[ids], np.ones((1, width), np.float32)]))
        rows = np.full(length, len(ids), np.int32)
        rows[ids] = np.arange(len(ids))
        for node in table.consumers():
            op = Builder(context, prefix=f"{node.name}/used")
            node.replace_input_with(1, op.constant(rows).take(op.wrap(operands(node)[1])).value)
            node.prepend(op.release())
    return cuts


def _only_decays(recipe: Recipe) -> bool:
    return recipe.name == "adamw" or (recipe.name in ("adam", "sgd") and not recipe.settings["weight_decay"])


def _looks_up(node: ir.Node, index: int, tokens: str) -> bool:
    if not is_op(node, "Gather") or index or node.attributes.get_int("axis", 0):
        return False
    ids = source_through(operands(node)[1], *IN_ORDER, "Gather")
    return ids.is_graph_input() and ids.name == tokens
