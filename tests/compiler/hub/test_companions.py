import codecs
from pathlib import Path

import pytest

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.hub.companions import find_companions
from onnx_autodiff.compiler.hub.location import locate


@pytest.fixture
def companions(publish):
    return lambda files: find_companions(locate(publish("m", files=files)))


def test_they_lie_beside_the_file_or_above_and_are_never_code(companions):
    found = companions({"vocab.txt": "", "config.json": {"at": 0}, "onnx/config.json": {"at": 1}, "a.py": ""})
    assert set(found.files) == {Path("m/vocab.txt"), Path("m/config.json"), Path("m/onnx/config.json")}
    assert (found.config, found.path("vocab.txt")) == ({"at": 1}, Path("m/vocab.txt"))


def test_only_a_folder_called_onnx_is_looked_above(publish):
    publish("m", "other/model.onnx", {"config.json": {"model_type": "bert"}})
    found = find_companions(locate("m/other/model.onnx"))
    assert (found.files, found.config, found.path("config.json")) == ([], {}, None)
    assert (found.labels, found.pooling, found.ties_embeddings) == (None, None, False)


@pytest.mark.parametrize(("model", "owner"), [("m", "m"), ("m/onnx/model.onnx", "p")])
def test_a_processor_replaces_whole_groups_but_not_the_configuration_of_a_folder(publish, model, owner):
    publish("m", files=dict.fromkeys(["config.json", "vocab.txt", "preprocessor_config.json"], ""))
    publish("p", None, dict.fromkeys(["config.json", "tokenizer.json"], ""))
    expected = {f"{owner}/config.json", "p/tokenizer.json", "m/preprocessor_config.json"}
    assert set(find_companions(locate(model), "p").files) == set(map(Path, expected))


@pytest.mark.parametrize(("processor", "complaint"), [("missing", "not a folder"), ("m", "has no tokenizer")])
def test_a_processor_must_have_something(publish, processor, complaint):
    with pytest.raises(AutodiffError, match=complaint):
        find_companions(locate(publish("m")), processor)


@pytest.mark.parametrize("text", ["", '{"a": ', "[]", "[" * 10**5], ids=["empty", "cut", "list", "deep"])
def test_a_damaged_file_is_an_error_when_it_is_read(companions, text):
    found = companions({"config.json": text})
    with pytest.raises(AutodiffError, match=r"config\.json' is damaged"):
        found.json("config.json")


def test_a_byte_order_mark_does_no_harm(companions):
    found = companions({"config.json": ""})
    Path("m/config.json").write_bytes(codecs.BOM_UTF8 + '{"id2label": {"0": "é"}}'.encode())
    assert found.labels == ["é"]


def test_labels_are_in_the_order_of_their_numbers(companions):
    names = dict(sorted((str(index), f"class {index}") for index in range(12)))
    assert companions({"config.json": {"id2label": names}}).labels == [f"class {i}" for i in range(12)]
    with pytest.raises(AutodiffError, match="id2label"):
        _ = companions({"config.json": {"id2label": {"1": "a", "2": "b"}}}).labels


@pytest.mark.parametrize(
    ("config", "is_tied"),
    [
        ({"model_type": "gpt2"}, True),
        ({"model_type": "gemma2"}, True),
        ({"model_type": "llama"}, False),
        ({"model_type": "qwen3_moe"}, False),
        ({"model_type": "gpt2", "tie_word_embeddings": False}, False),
        ({"model_type": "llama", "tie_word_embeddings": True}, True),
        ({"model_type": "gemma3", "text_config": {"tie_word_embeddings": False}}, False),
    ],
)
def test_tying_is_stated_or_follows_from_the_type(companions, config, is_tied):
    assert companions({"config.json": config}).ties_embeddings is is_tied


@pytest.mark.parametrize(
    ("config", "pooling"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, "first"),
        ({"pooling_mode_cls_token": False, "pooling_mode_mean_tokens": True}, "mean"),
        ({"pooling_mode_lasttoken": True, "include_prompt": True}, "last"),
        ({"pooling_mode": "cls"}, "first"),
        ({"pooling_mode": ["mean"]}, "mean"),
    ],
)
def test_pooling_is_that_of_sentence_transformers(companions, config, pooling):
    assert companions({"1_Pooling/config.json": config}).pooling == pooling


@pytest.mark.parametrize("config", [{"pooling_mode_max_tokens": True}, {"pooling_mode": ["cls", "max"]}])
def test_other_pooling_is_an_error_when_it_is_asked_for(companions, config):
    found = companions({"1_Pooling/config.json": config})
    with pytest.raises(AutodiffError, match=r"max.* not supported"):
        _ = found.pooling
