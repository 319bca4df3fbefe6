from pathlib import Path

import numpy as np
import onnx
import pytest
from support import normal, run

from onnx_autodiff import check, differentiate
from onnx_autodiff.compiler import extras
from onnx_autodiff.compiler.errors import AutodiffError, UsageError
from onnx_autodiff.compiler.files.load import load_model
from onnx_autodiff.compiler.hub.companions import find_companions
from onnx_autodiff.compiler.hub.location import locate

WANTED = {"config.json": {"model_type": "bert"}, "tokenizer.json": "a", "1_Pooling/config.json": "b"}
UNWANTED = {"model.safetensors": "c", "modeling.py": "d", "onnx/model_q4.onnx": "e", "old/config.json": "f"}
DATA = ["model.onnx_data", "model.onnx_data_1"]


def weight(location):
    return load_model(location.file).model.graph.initializers["w"].const_value.numpy()


def test_only_the_model_its_data_and_its_companions_are_downloaded_and_only_once(hub, publish):
    publish("hub/main/me/net", files=WANTED | UNWANTED, data=DATA)
    location = locate("hf://me/net")
    assert locate(Path("hf://me/net")) == locate("hf://me/net") == location
    assert sorted(hub.sent) == sorted([*WANTED, "onnx/model.onnx", *(f"onnx/{name}" for name in DATA)])
    assert (location.name, location.is_folder) == ("hf://me/net", True)
    assert location.file == location.root / "onnx/model.onnx"
    assert set(find_companions(location).by_name) == set(WANTED)


def test_external_data_in_the_cache_reaches_onnx_and_onnxruntime(hub, publish):
    publish("hub/main/me/net", data=DATA)
    train, x = differentiate(locate("hf://me/net").file), normal(2, 32)
    onnx.checker.check_model(train, full_check=True)
    assert check(train).status == "passed"
    logits = run(train, {"x": x, "logits_grad": normal(2, 16)})["logits"]
    np.testing.assert_allclose(logits, x @ normal(32, 32) @ normal(32, 16), atol=1e-4)


@pytest.mark.parametrize(
    ("address", "place", "model"),
    [
        ("me/net/onnx/model_fp16.onnx", "main/me/net", "onnx/model_fp16.onnx"),
        ("me/net/cpu/int4/", "main/me/net/cpu/int4", "model.onnx"),
        ("me/net@v2", "v2/me/net", "model.onnx"),
        ("models/me/net@refs/pr/3/a.onnx", "refs/pr/3/me/net", "a.onnx"),
        ("me/net@dev%2Fnew", "dev/new/me/net", "onnx/model.onnx"),
    ],
)
def test_an_address_may_name_a_file_a_folder_or_a_revision(hub, publish, address, place, model):
    publish("hub/main/me/net")
    publish(f"hub/{place}", model, {"config.json": {"place": place}}, data=["weights"], seed=1)
    location = locate(f"hf://{address}")
    assert np.array_equal(weight(location), normal(32, 16, seed=1))
    assert find_companions(location).config == {"place": place}


def test_the_cache_stands_in_for_a_hub_that_is_down(hub, publish):
    publish("hub/main/me/net", files=WANTED | UNWANTED, data=DATA)
    location = locate("hf://me/net")
    hub.is_down = True
    assert locate("hf://me/net") == location
    assert find_companions(location, "hf://me/net").config == WANTED["config.json"]
    (location.file.parent / DATA[1]).unlink()
    for address in "hf://me/other", "hf://me/net/onnx/model_q4.onnx", "hf://me/net":
        with pytest.raises(AutodiffError, match=r"not in the cache.* cannot be reached: .*503"):
            locate(address)


@pytest.mark.parametrize(
    ("address", "complaint"),
    [
        ("me/missing", "does not exist, or it is private"),
        ("me/gated", "gated. Accept its terms"),
        ("me/net@v9", "no revision 'v9'"),
        ("me/net/onnx/modle.onnx", "Did you mean 'onnx/model.onnx'"),
        ("me/torch", "PyTorch weights"),
        ("me/half", "lacks 'onnx/weights'"),
        ("me/n et", "Check the name"),
    ],
)
def test_what_cannot_be_had_is_explained(hub, publish, address, complaint):
    for name in "net", "gated", "half":
        publish(f"hub/main/me/{name}", data=["weights"])
    Path("hub/main/me/half/onnx/weights").unlink()
    publish("hub/main/me/torch", None, {"model.safetensors": ""})
    with pytest.raises(AutodiffError, match=complaint):
        locate(f"hf://{address}")


@pytest.mark.parametrize("address", ["hf://", "hf://gpt2", "hf://datasets/me/rows", "hf://me/net/../a.onnx"])
def test_a_wrong_address_is_a_usage_error(hub, address):
    with pytest.raises(UsageError, match="hf://OWNER/REPO"):
        locate(address)


def test_data_outside_the_folder_is_neither_downloaded_nor_read(hub, publish):
    publish("hub/main/me/net", data=["../weights"])
    with pytest.raises(AutodiffError, match="outside the model's folder"):
        weight(locate("hf://me/net"))
    assert hub.sent == ["onnx/model.onnx"]


def test_a_processor_brings_its_companions_alone(hub, publish):
    publish("hub/main/me/net", files=WANTED | UNWANTED)
    companions = find_companions(locate(publish("m") / "onnx/model.onnx"), "hf://me/net")
    assert sorted(hub.sent) == sorted(companions.by_name) == sorted(WANTED)


def test_quiet_turns_progress_off_for_the_download_alone(hub, publish, monkeypatch):
    import huggingface_hub
    from huggingface_hub.utils import are_progress_bars_disabled

    download, seen, before = huggingface_hub.hf_hub_download, [], are_progress_bars_disabled()

    def spy(*arguments, **keywords):
        seen.append(are_progress_bars_disabled())
        return download(*arguments, **keywords)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", spy)
    publish("hub/main/me/net")
    locate("hf://me/net", quiet=True)
    locate("hf://me/net")
    assert seen == [True, before]


def test_a_missing_extra_is_named(hub, monkeypatch):
    monkeypatch.setattr(extras, "find_spec", lambda _: None)
    with pytest.raises(AutodiffError, match=r"huggingface_hub: pip install '\.\[data\]'"):
        locate("hf://me/net")
