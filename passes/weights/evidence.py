"""What a file shows about one float constant: its name, the exporter's tag, its uses and its values."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np
import onnx_ir as ir

from onnx_autodiff.compiler.graph.ports import Functions
from onnx_autodiff.compiler.shapes.facts import Array
from onnx_autodiff.passes.weights import roles as role
from onnx_autodiff.passes.weights.aliases import is_generated

Result = TypeVar("Result")

# Paddle numbers the parameters of a layer.
PADDLE_PARAMETER = re.compile(r"\.[wb]_\d+$")
_PARAMETER = re.compile(
    r"(weights?|bias|kernel|gamma|beta|gain|token|embed(dings?)?|A_log|(^|[._/])[wWb])[\d_:]*$"
    r"|ReadVariableOp|\.parametrizations\.|\.weight_[gv]$"
)
_CONSTANT = re.compile(r"(^|[._/])([Cc]onst(ant)?|full)([._:]|$)|/[xy]:0$|cst\d*$")


@dataclass
class Evidence:
    value: ir.Value
    tensor: ir.TensorProtocol
    functions: Functions
    # What the dynamo exporter says that it is.
    tag: str | None = None

    @property
    def name(self) -> str:
        return self.value.name or ""

    @cached_property
    def uses(self) -> list[tuple[ir.Node, int]]:
        return list(role.uses_of(self.value, self.functions))

    @cached_property
    def roles(self) -> set[str]:
        return role.roles_of(self.value, self.functions)

    @property
    def in_a_layer(self) -> bool:
        return not self.roles.isdisjoint({*role.WEIGHT_ROLES, role.INSTANCE_NORM})

    @property
    def is_tagged_parameter(self) -> bool:
        return self.tag == "PARAMETER"

    @property
    def is_called_parameter(self) -> bool:
        """By its tag or its name."""
        return self.is_tagged_parameter or any(x.search(self.name) for x in (_PARAMETER, PADDLE_PARAMETER))

    @property
    def is_anonymous(self) -> bool:
        return is_generated(self.name) or _CONSTANT.search(self.name) is not None

    @property
    def is_module_attribute(self) -> bool:
        """Whether it has a name such as `block.decay`, which may be a parameter's or a buffer's."""
        return "." in self.name and not self.is_anonymous

    @property
    def is_vector(self) -> bool:
        return self.tensor.size in self.tensor.shape.numpy()

    def examine(self, function: Callable[[Array], Result]) -> Result:
        """Apply `function` to the values. External ones are only mapped, so it must keep no view of them."""
        with np.errstate(all="ignore"):
            result = function(self.tensor.numpy())
        if isinstance(self.tensor, ir.ExternalTensor):
            self.tensor.release()  # Or each would keep a file descriptor open.
        return result

    def values(self) -> Array:
        return self.examine(lambda values: values.astype(np.float64))
