from pathlib import Path

import pytest

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.hub.location import Location, locate


@pytest.mark.parametrize("model", ["onnx/model.onnx", "model.onnx"])
def test_a_folder_and_its_file_have_one_root(publish, model):
    publish("m", model)
    assert locate("m/") == Location("m/", Path("m", model), Path("m"), is_folder=True)
    assert locate(Path("m", model)) == Location(f"m/{model}", Path("m", model), Path("m"), is_folder=False)


def test_the_root_is_found_from_within_the_onnx_folder(publish, monkeypatch):
    root = publish("m").resolve()
    assert locate("m/onnx").root == Path("m")
    monkeypatch.chdir("m/onnx")
    assert locate("model.onnx").root.resolve() == locate(".").root.resolve() == root


def test_genai_may_name_the_model(publish):
    publish(
        "m", "phi-int4.onnx", {"genai_config.json": {"model": {"decoder": {"filename": "phi-int4.onnx"}}}}
    )
    assert locate("m").file == Path("m/phi-int4.onnx")


def test_a_missing_file_is_left_to_the_loader():
    assert locate("missing.onnx").file == Path("missing.onnx")


@pytest.mark.parametrize(
    ("files", "complaint"),
    [
        ({"onnx/b.onnx": "", "a.onnx": ""}, "It has 'a.onnx', 'onnx/b.onnx'. Name one, as in 'm/a.onnx'"),
        ({"model.safetensors": "", "config.json": {}}, "PyTorch weights .* Export it"),
        ({"genai_config.json": {"model": {"decoder": {"filename": "../x.onnx"}}}}, "no .onnx file"),
        ({"genai_config.json": "{"}, "genai_config.json' is damaged"),
        ({}, "no .onnx file"),
    ],
)
def test_a_folder_without_the_model_says_what_it_has(publish, files, complaint):
    publish(".", "x.onnx")
    with pytest.raises(AutodiffError, match=complaint):
        locate(publish("m", None, files))
