"""Skipping what older releases of onnx and onnxruntime lack or get wrong. On recent ones nothing skips."""

import contextlib

import onnx
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as native

from onnx_autodiff.runtime.engine.ort import onnxruntime

IS_OLD = any(
    tuple(map(int, library.__version__.split(".")[:2])) < recent
    for library, recent in ((onnx, (1, 24)), (onnxruntime, (1, 32)))
)


def needs_recent(feature):
    if IS_OLD:
        pytest.skip(f"needs a recent onnx and onnxruntime for {feature}")


@contextlib.contextmanager
def running_a_source():
    """Skips where an old onnxruntime refuses a model that the compiler has not touched."""
    try:
        yield
    except (
        native.Fail,
        native.InvalidArgument,
        native.InvalidGraph,
        native.NotImplemented,
        native.RuntimeException,
    ):
        needs_recent("its source model")
        raise
