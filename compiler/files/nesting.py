"""Bounding how deep a model nests and how far its calls expand, before anything recurses over it."""

from __future__ import annotations

from typing import NamedTuple

import onnx

from onnx_autodiff.compiler import limits
from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.files import protos

_Key = tuple[str, str, str]


class _Extent(NamedTuple):
    nodes: int
    levels: int


def check_nesting(model: onnx.ModelProto) -> None:
    survey = _Survey(model)
    nodes = survey.body(model.graph, level=0, subgraph_level=0).nodes
    if nodes > limits.MAX_EXPANDED_NODES:
        raise AutodiffError(
            f"Graph '{model.graph.name}' has {nodes:,} nodes with its function calls expanded, beyond the "
            f"limit of {limits.MAX_EXPANDED_NODES:,}. Express the repetition as a Loop."
        )
    for key in survey.functions:
        survey.call(key, level=1)


def _key(domain: str, name: str, overload: str) -> _Key:
    return "" if domain == "ai.onnx" else domain, name, overload


class _Survey:
    def __init__(self, model: onnx.ModelProto) -> None:
        self.functions: dict[_Key, onnx.FunctionProto] = {}
        self._extents: dict[_Key, _Extent] = {}
        self._calling: list[_Key] = []
        for function in model.functions:
            key = _key(function.domain, function.name, function.overload)
            if self.functions.setdefault(key, function) != function:
                raise AutodiffError(
                    f"The function '{protos.title(function)}' has two different definitions. Remove one."
                )

    def body(self, body: protos.Body, level: int, subgraph_level: int) -> _Extent:
        _check_level(body, subgraph_level, limits.MAX_SUBGRAPH_DEPTH, "subgraphs")
        _check_level(body, level, limits.MAX_NESTING, "subgraphs and function calls")
        inner = []
        for node in body.node:
            for subgraph in protos.subgraphs(node):
                inner.append(self.body(subgraph, level + 1, subgraph_level + 1))
            if (key := _key(node.domain, node.op_type, node.overload)) in self.functions:
                inner.append(self.call(key, level + 1))
        levels = max((extent.levels + 1 for extent in inner), default=0)
        _check_level(body, level + levels, limits.MAX_NESTING, "subgraphs and function calls")
        return _Extent(len(body.node) + sum(extent.nodes for extent in inner), levels)

    def call(self, key: _Key, level: int) -> _Extent:
        if key in self._calling:
            cycle = [*self._calling[self._calling.index(key) :], key]
            raise AutodiffError(
                "The model's functions are recursive, which ONNX forbids: they call one another in the cycle "
                f"{' -> '.join(protos.title(self.functions[k]) for k in cycle)}. Use a Loop instead."
            )
        if key not in self._extents:
            self._calling.append(key)
            self._extents[key] = self.body(self.functions[key], level, subgraph_level=0)
            self._calling.pop()
        return self._extents[key]


def _check_level(body: protos.Body, level: int, limit: int, what: str) -> None:
    if level > limit:
        raise AutodiffError(
            f"At graph '{protos.title(body)}', {what} nest beyond the limit of {limit} levels. "
            "Flatten the model."
        )
