import errno
import itertools
import json
import os
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import normal

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.files.load import load_model
from onnx_autodiff.compiler.hub.companions import find_companions
from onnx_autodiff.compiler.hub.destination import Destination
from onnx_autodiff.compiler.hub.location import locate

CONFIG = {"architectures": ["BertForSequenceClassification"], "id2label": {"0": "a"}, "label2id": {"a": 0}}
FILES = {"config.json": CONFIG, "tokenizer.json": "{ }", "1_Pooling/config.json": "{}"}
GENAI = {"genai_config.json": {}, "chat_template.jinja": "{{ messages }}"}


def destination(model, output, processor=None):
    location = locate(model)
    return Destination.of(output, location, find_companions(location, processor))


def write(model, output, processor=None, **keywords):
    target, source = destination(model, output, processor), load_model(locate(model).file)
    return target.write(source.model, external=source.external, inputs=source.files, **keywords)


def contents(folder="."):
    """Every file and folder, hidden ones included."""
    return {x.relative_to(folder).as_posix(): x.is_file() and x.read_bytes() for x in Path(folder).rglob("*")}


def weight(path):
    return onnx.numpy_helper.to_array(onnx.load(path).graph.initializer[1])


def config(folder):
    return json.loads(Path(folder, "config.json").read_text())


def assert_refused(model, output, complaint):
    """Both beforehand and at the end, and with nothing touched."""
    before = contents()
    with pytest.raises(AutodiffError, match=complaint):
        destination(model, output).require_writable([])
    with pytest.raises(AutodiffError, match=complaint):
        write(model, output)
    assert contents() == before


def test_a_folder_gets_the_layout_again(publish):
    source = contents(publish("m", files=FILES))
    publish("m", None, {"modeling.py": "", "model.safetensors": "", "onnx/model_q4.onnx": ""})
    before = contents()
    destination("m", "a/b/").require_writable([])
    assert contents() == before
    written = write("m", "a/b/", labels=["a"])
    assert (written[0], set(written[1:])) == (Path("a/b/onnx/model.onnx"), {Path("a/b", x) for x in FILES})
    assert contents("a/b") | {"onnx/model.onnx": ""} == source | {"onnx/model.onnx": ""}
    onnx.checker.check_model(written[0], full_check=True)
    assert np.array_equal(weight(written[0]), normal(32, 16))


def test_a_tuned_folder_is_a_source_that_gives_the_same_bytes(publish):
    write(publish("m", files=FILES, data=["model.onnx_data"]), "first/", labels=["x", "y"])
    write("first", "second/", labels=["x", "y"])
    assert contents("first") == contents("second")
    write("first", "plain.onnx")
    assert not onnx.load("plain.onnx").metadata_props


def test_a_file_gets_its_parents_and_no_companions(publish):
    written = write(publish("m", files=FILES, data=["weights"]), "a/b/tuned.onnx", labels=["x"])
    assert written == [Path("a/b/tuned.onnx"), Path("a/b/tuned.onnx.data")]
    assert set(contents("a/b")) == {"tuned.onnx", "tuned.onnx.data"}


def test_a_slash_or_an_existing_folder_means_a_folder(publish):
    publish("m")
    Path("old").mkdir()
    assert [destination("m", x).is_folder for x in ("new", "new/", "old", ".")] == [False, True, True, True]
    assert destination("m", ".").path.name == Path.cwd().name


def test_both_configurations_get_the_labels_and_the_changes(publish):
    publish("m", files={"config.json": CONFIG | {"at": 0}, "onnx/config.json": CONFIG | {"at": 1}})
    write("m", "out/", labels=["é", "007"], config={"tie_word_embeddings": False})
    for at, tuned in enumerate([config("out"), config("out/onnx")]):
        assert (tuned["at"], tuned["label2id"], tuned["tie_word_embeddings"]) == (
            at,
            {"é": 0, "007": 1},
            False,
        )


def test_labels_alone_make_a_configuration(publish):
    assert write(publish("m", "net.onnx") / "net.onnx", "out/") == [Path("out/net.onnx")]
    write("m/net.onnx", "out/", labels=["x", "y"])
    assert find_companions(locate("out/net.onnx")).labels == ["x", "y"]


def test_the_files_of_a_processor_go_to_the_root(publish):
    write(publish("m"), "out/", publish("p", None, FILES))
    assert contents("out").items() >= contents("p").items()


@pytest.mark.parametrize(
    ("model", "data", "tuned", "declared"),
    [
        ("onnx/model.onnx", ["model.onnx_data", "model.onnx_data_1"], "_data", {"model.onnx": 1}),
        ("onnx/model.onnx", ["weights"], "_data", {"model.onnx": 1}),
        ("onnx/model.onnx", ["model.onnx.data"], ".data", None),
        ("model.onnx", ["model.onnx_data"], "_data", None),
        ("model.onnx", ["weights"], ".data", None),
    ],
)
def test_external_data_has_the_name_that_consumers_expect(publish, model, data, tuned, declared):
    written = write(publish("m", model, {"config.json": CONFIG}, data), "out/")
    assert written == [Path("out", name) for name in (model, model + tuned, "config.json")]
    assert np.array_equal(weight(written[0]), normal(32, 16))
    assert config("out").get("transformers.js_config", {}).get("use_external_data_format") == declared


@pytest.mark.parametrize("order", list(itertools.permutations(["web", "genai", "bare"], 2)), ids="-".join)
def test_an_earlier_write_goes_and_the_users_files_stay(publish, order):
    publish("web", files=FILES, data=["model.onnx_data"])
    publish("genai", "model.onnx", GENAI, data=["model.onnx.data"])
    publish("bare")
    write(order[0], "out/")
    own = {"log.csv": "1", "checkpoint/state.safetensors": "2", "vocab.txt": "3", "best.onnx": "4"}
    for folder in "out/", "fresh/":
        write(order[1], f"{publish(folder, None, own)}/")
    assert contents("out") == contents("fresh")
    assert all(Path("out", name).read_text() == text for name, text in own.items())


def test_a_model_from_elsewhere_is_replaced_with_its_companions(publish):
    publish("out", files=GENAI | {"config.json": "old"}, data=["model.onnx_data", "model.onnx_data_1"])
    for folder in "out/", "fresh/":
        write(publish("m", files=FILES), folder)
    assert contents("out") == contents("fresh")


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.onnx"])
def test_a_file_of_the_users_in_the_way_is_refused(publish, name):
    publish("out", None, {name: "mine"})
    assert_refused(publish("m", files=FILES), "out", f"it holds '{name}'")


@pytest.mark.parametrize("output", ["m", "m/onnx/", "link/", "m/onnx/model.onnx", "new/../m/onnx/model.onnx"])
def test_the_source_is_never_overwritten(publish, output):
    Path("link").symlink_to(publish("m", files=FILES))
    assert_refused("m", output, "overwrite the input")


def test_neither_a_processor_nor_another_input_is_overwritten(publish):
    write(publish("m", files=FILES), "out/")
    with pytest.raises(AutodiffError, match="overwrite the input"):
        destination("m", "out", processor="out").require_writable([])
    with pytest.raises(AutodiffError, match="overwrite the input"):
        destination("m", "out").require_writable([Path("out/tokenizer.json")])


def test_nothing_is_written_into_the_cache(hub, publish):
    publish("hub/main/me/net")
    root = locate("hf://me/net").root
    for output in f"{root}/tuned/", root / "tuned.onnx":
        assert_refused("hf://me/net", output, "hub's cache")


@pytest.mark.parametrize(
    ("output", "complaint"),
    [("file/", "'file' is not a folder"), ("file/a/b.onnx", "not a folder"), (f"a/{'b' * 300}/", "too long")],
    ids=["file", "below a file", "long"],
)
def test_a_place_that_cannot_be_made_is_refused(publish, output, complaint):
    Path("file").write_text("mine")
    assert_refused(publish("m"), output, complaint)


def test_a_damaged_configuration_is_refused_beforehand(publish):
    assert_refused(publish("m", files={"config.json": "{"}), "out/", "damaged")


@pytest.mark.parametrize("output", ["t.safetensors", "t.NPZ", "t.pt", "t.gguf", "hf://me/tuned", ""])
def test_another_format_or_the_hub_is_no_output(publish, output):
    with pytest.raises(AutodiffError, match="Cannot write"):
        destination(publish("m"), output)


def fill_the_disk(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def test_a_full_disk_leaves_no_new_folder(publish, monkeypatch):
    before = contents(publish("m", files=FILES).parent)
    monkeypatch.setattr(Path, "write_text", fill_the_disk)
    with pytest.raises(AutodiffError, match="No space left"):
        write("m", "a/b/", labels=["x"])
    assert contents() == before


def visible(folder):
    return {
        name: content for name, content in contents(folder).items() if content and ".autodiff-" not in name
    }


def test_no_rename_shows_a_mixed_folder_and_any_may_fail(publish, monkeypatch):
    write(publish("old", "model.onnx", GENAI | FILES, data=["model.onnx.data"]), "earlier/")
    write(publish("new", files=FILES, data=["model.onnx_data"], seed=1), "later/", labels=["x"])
    whole, replace = [visible("earlier"), visible("later")], os.replace

    def spy(source, target):
        now = visible("out")
        assert now in whole or not any(name.endswith(".onnx") for name in now)
        (fill_the_disk if next(renames) == failing else replace)(source, target)

    monkeypatch.setattr(os, "replace", spy)
    shutil.copytree("earlier", "out")
    for failing in itertools.count():
        renames = itertools.count()
        try:
            write("new", "out/", labels=["x"])
            break
        except AutodiffError:
            assert contents("out") == contents("earlier"), f"rename {failing}"
    assert failing > len(FILES)
    assert contents("out") == contents("later")


def test_new_weights_alone_are_swapped_in_one_step(publish, monkeypatch):
    write(publish("old", files=FILES), "out/", labels=["x"])
    names, replace = set(visible("out")), os.replace

    def spy(source, target):
        replace(source, target)
        assert set(visible("out")) == names

    monkeypatch.setattr(os, "replace", spy)
    written = write(publish("new", files=FILES, seed=1), "out/", labels=["x"])
    assert np.array_equal(weight(written[0]), normal(32, 16, seed=1))
