import numpy as np
import onnx
import pytest
from decoders import batch, decoder
from releases import needs_recent
from support import compile_model, count, manifest, normal, parse, run

from onnx_autodiff import check, differentiate
from onnx_autodiff.cli.main import main

FLAGS = {"loss": "cross-entropy,of=logits,shift", "wrt": ["table", "gain"]}


def cosine(model, exact, feeds):
    found, wanted = (
        np.concatenate([results[x].ravel() for x in manifest(exact)["gradients"].values()])
        for results in (run(model, feeds), run(exact, feeds))
    )
    return found @ wanted / np.linalg.norm(found) / np.linalg.norm(wanted)


def test_frozen_layers_run_in_integers_both_ways_and_the_head_does_not():
    rounded = compile_model(decoder(), precision="int8", **FLAGS)
    assert (count(rounded, "RotatedProduct"), count(rounded, "Product")) == (3, 3)
    assert {"head", "qkv", "out", "wide"} & {x.name for x in rounded.graph.initializer} == {"head"}
    assert 0.995 < cosine(rounded, compile_model(decoder(), **FLAGS), batch()) < 1 - 1e-6


def test_rows_of_any_size_and_of_zeros_keep_their_precision():
    source = parse("g (float[N, 80] x) => (float[N, 3] y) { h = Gemm<transB=1>(x, w, b)  y = MatMul(h, v) }")
    weights = {"w": normal(96, 80), "b": 0 * normal(96), "v": normal(96, 3)}
    source.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in weights.items())
    sizes = np.float32([[1e4], [1], [1e-4], [0]])
    feeds = {"x": normal(4, 80) * sizes, "y_grad": normal(4, 3) * sizes}
    found, wanted = (run(compile_model(source, wrt="x", precision=x), feeds) for x in ("int8", "float32"))
    for name in "y", "x_grad":
        errors, norms = (np.linalg.norm(x, axis=1) for x in (found[name] - wanted[name], wanted[name]))
        assert errors.any()
        assert (errors <= 0.06 * norms).all()


def test_the_check_reports_the_cosine_with_or_without_the_source(tmp_path, capsys):
    needs_recent("a padded prompt in GroupQueryAttention")
    onnx.save(decoder(), source := tmp_path / "model.onnx")
    np.savez(inputs := tmp_path / "inputs.npz", **batch())
    flags = f"--loss {FLAGS['loss']} --lora rank=2 --precision int8 --strict --inputs {inputs}"
    assert main([str(source), "-o", str(tmp_path / "train.onnx"), *flags.split()]) == 0
    assert "cosine of 0.99" in " ".join(capsys.readouterr().err.split()).replace("1.000", "0.99")
    report = check(tmp_path / "train.onnx", batch())
    assert (report.status, report.compared) == ("passed", 8)
    assert 0.99 < report.cosine < 1


def test_trained_weights_stay_in_float32():
    with pytest.warns(UserWarning, match="changes nothing"):
        differentiate(decoder(), precision="int8", loss=FLAGS["loss"])
