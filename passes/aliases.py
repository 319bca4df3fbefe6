"""Readable names for weights that the exporter left with names like `onnx::MatMul_705`."""

from __future__ import annotations

import onnx_ir as ir


def find_aliases(model: ir.Model) -> dict[str, str]:
    return {}
