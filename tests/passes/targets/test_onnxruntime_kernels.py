import copy

import numpy as np
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as native
from releases import needs_recent
from sampling import table
from support import compile_model, count, gradients, manifest, normal, parse, run

from onnx_autodiff.compiler.autodiff import registry
from onnx_autodiff.passes.targets.onnxruntime_kernels import FALLBACK_TYPES

ROWS = [pytest.param(row, id=f"{family}: {row}") for family, rows in table().items() for row in rows[::8]]


def types_with_a_kernel(op_type):
    return {
        name
        for kernel in native.get_all_opkernel_def()
        if (kernel.provider, kernel.domain, kernel.op_name) == ("CPUExecutionProvider", "", op_type)
        and kernel.version_range[1] >= 18
        for name in kernel.type_constraints.get("T") or kernel.type_constraints["T1"]
    }


def test_the_table_lists_real_gaps_and_stand_ins_that_run():
    for (op_type, lacking), fallback in FALLBACK_TYPES.items():
        available = types_with_a_kernel(op_type)
        assert f"tensor({lacking.name.lower()})" not in available, op_type
        assert f"tensor({fallback.name.lower()})" in available, op_type


def test_only_the_added_node_without_a_kernel_loses_precision(monkeypatch):
    def rule(s, g, x):
        chosen = s.op.Where(x > 0, x < 1, x < -1)
        yield x, g * s.op.Cosh(x) * chosen.cast(g.dtype)

    monkeypatch.setitem(registry.RULES, "Exp", registry.Rule(rule))
    compiled = compile_model("g (double[2] x) => (double[2] y) { y = Exp(x) }")
    seed = np.array([1 + 1e-12, 1])
    found = gradients(compiled, {"x": np.array([1e-9, -0.5])}, {"y": seed})["x"]
    assert found.tolist() == [seed[0], 0]


def test_a_source_node_is_left_as_it_is():
    compiled = compile_model(parse("g (double[2] x) => (double[2] y) { y = Tan(x) }"))
    assert count(compiled, "Cast") == 0


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float16, 3e-2), (np.float64, 1e-3)])
@pytest.mark.parametrize("sample", ROWS)
def test_a_gradient_has_its_own_type_and_runs_wherever_the_source_does(sample, dtype, tolerance):
    if dtype == np.float64:
        needs_recent("Cos and FusedMatMul in float64")
    retyped = copy.copy(sample)
    retyped.values = {k: v.astype(dtype) if v.dtype == np.float32 else v for k, v in sample.values.items()}
    try:
        source = retyped.model(dynamic=True)
    except (native.Fail, native.InvalidGraph, native.NotImplemented, native.RuntimeException):
        pytest.skip("onnxruntime cannot run the source in this type")
    found, wanted = all_gradients(source, retyped), all_gradients(sample.model(dynamic=True), sample)
    for name, gradient in wanted.items():
        assert found[name].dtype == retyped.values[name].dtype
        np.testing.assert_allclose(found[name], gradient, atol=tolerance * (np.abs(gradient).max() + 0.01))


def all_gradients(source, sample):
    compiled, outputs = compile_model(source, wrt=sample.wrt, **sample.options), run(source, sample.values)
    seeds = {y: normal(*outputs[y].shape).astype(outputs[y].dtype) for y in manifest(compiled)["seeds"]}
    return gradients(compiled, sample.values, seeds)
