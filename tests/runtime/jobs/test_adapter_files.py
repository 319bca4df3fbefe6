"""Adapters on their way out to PEFT and onnxruntime, and in from PEFT."""

import json

import numpy as np
import onnx
import pytest
import safetensors.numpy
from published import ROWS, model_folder
from support import normal, parse, run

from onnx_autodiff import AutodiffError, evaluate, export, train
from onnx_autodiff.runtime.engine.ort import onnxruntime

X = normal(6, 8)
FAST = {"optimizer": "adam,lr=0.05", "epochs": 3, "no_check": True, "quiet": True, "threads": 1}
PACKED = "model.layers.0.attn.qkv_proj.MatMul.weight"


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(text, path="model.onnx", **weights):
    model = parse(text)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in weights.items())
    onnx.save(model, path)
    return path


def two_layers():
    text = """g (float[N, 8] x) => (float[N, 3] y) { h = MatMul(x, "body.first.weight")  t = Tanh(h)
        y = Gemm<transB=1>(t, "classifier.weight", "classifier.bias") }"""
    weights = {"body.first.weight": normal(8, 8), "classifier.weight": normal(3, 8)}
    return saved(text, **weights | {"classifier.bias": normal(3)})


def tuned(output, **flags):
    return train(two_layers(), data={"x": X, "labels": 3 * X[:, :3]}, output=output, **FAST | flags)


def results(path):
    return run(onnx.load(path), {"x": X})["y"]


def peft_folder(folder, tensors, **config):
    folder.mkdir()
    (folder / "adapter_config.json").write_text(
        json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 6} | config)
    )
    named = {f"base_model.model.{name}.weight": x for name, x in tensors.items()}
    safetensors.numpy.save_file(named, folder / "adapter_model.safetensors")
    return folder


def test_a_saved_adapter_gives_the_tuned_model_again_and_training_goes_on_from_it():
    first = tuned("tuned.onnx", lora="r=2,lora_alpha=4,target=first", new_head=3, save_adapter="adapter")
    export("model.onnx", adapter="adapter", output="again.onnx")
    np.testing.assert_allclose(results("again.onnx"), results("tuned.onnx"), atol=1e-5)
    second = tuned("further.onnx", adapter="adapter")
    assert second.losses[0] == pytest.approx(np.square(results("tuned.onnx") - 3 * X[:, :3]).mean(), rel=1e-4)
    assert second.losses[0] < first.losses[0]


def test_onnxruntime_applies_its_own_format_to_the_base_model():
    tuned("tuned.onnx", lora="rank=2", save_adapter="task.onnx_adapter")
    np.testing.assert_allclose(results("task.base.onnx"), results("model.onnx"), atol=1e-6)
    adapter, options = onnxruntime.LoraAdapter(), onnxruntime.RunOptions()
    adapter.Load("task.onnx_adapter")
    options.add_active_adapter(adapter)
    found = onnxruntime.InferenceSession("task.base.onnx").run(["y"], {"x": X}, options)[0]
    np.testing.assert_allclose(found, results("tuned.onnx"), atol=1e-4)


@pytest.mark.filterwarnings("ignore")
def test_peft_loads_ours_and_we_load_its():
    torch, peft = pytest.importorskip("torch"), pytest.importorskip("peft")

    def network():
        body = torch.nn.Sequential()
        body.add_module("first", torch.nn.Linear(8, 8, bias=False))
        whole = torch.nn.Sequential()
        for name, module in ("body", body), ("bend", torch.nn.Tanh()), ("classifier", torch.nn.Linear(8, 3)):
            whole.add_module(name, module)
        weights = {"body.first.weight": normal(8, 8).T, "classifier.weight": normal(3, 8)}
        whole.load_state_dict(
            {x: torch.tensor(y) for x, y in (weights | {"classifier.bias": normal(3)}).items()}
        )
        return whole

    tuned("tuned.onnx", lora="rank=2,alpha=5", new_head=3, save_adapter="ours")
    loaded = peft.PeftModel.from_pretrained(network(), "ours")
    np.testing.assert_allclose(loaded(torch.tensor(X)).detach(), results("tuned.onnx"), atol=1e-4)

    for wrt, target in ("classifier.*", "*.weight"), ("*.bias", "first"), ("classifier.weight", "first"):
        tuned("tuned.onnx", lora=f"rank=2,target={target}", wrt=wrt, save_adapter="more")
        loaded = peft.PeftModel.from_pretrained(network(), "more")
        np.testing.assert_allclose(loaded(torch.tensor(X)).detach(), results("tuned.onnx"), atol=1e-4)

    config = peft.LoraConfig(
        r=4,
        target_modules=["first", "classifier"],
        init_lora_weights=False,
        use_rslora=True,
        rank_pattern={"classifier": 2},
        alpha_pattern={"first": 3},
    )
    theirs = peft.get_peft_model(network(), config)
    theirs.save_pretrained("theirs")
    export("model.onnx", adapter="theirs", output="applied.onnx")
    np.testing.assert_allclose(results("applied.onnx"), theirs(torch.tensor(X)).detach(), atol=1e-4)


def test_a_packed_projection_takes_and_gives_its_three_modules(tmp_path):
    text = f"""g (float[B, T, 8] x, int32[B] last, int32 length) => (float[B, T, 16] y) {{
        packed = MatMul(x, "{PACKED}")
        y, k, v = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=1>
            (packed, "", "", "", "", last, length) }}"""
    saved(text, **{PACKED: normal(8, 32)})
    stem, a, bs = "model.layers.0.self_attn", normal(2, 8), {"q": normal(16, 2), "v": normal(8, 2)}
    tensors = {f"{stem}.{x}_proj.lora_{side}": y for x, b in bs.items() for side, y in (("A", a), ("B", b))}
    export("model.onnx", adapter=peft_folder(tmp_path / "in", tensors), output="a.onnx", save_adapter="out")
    export("model.onnx", adapter="out", output="b.onnx")
    change = 3 * np.concatenate([bs["q"] @ a, np.zeros((8, 8)), bs["v"] @ a]).T
    for path in "a.onnx", "b.onnx":
        merged = onnx.numpy_helper.to_array(onnx.load(path).graph.initializer[0])
        np.testing.assert_allclose(merged, normal(8, 32) + change, atol=1e-5)
    config = json.loads((tmp_path / "out" / "adapter_config.json").read_text())
    assert config["target_modules"] == [f"{stem}.{x}_proj" for x in "qkv"]


def test_generating_leaves_the_output_layer_alone():
    folder, data = model_folder("decoder"), {"text": [row["text"] for row in ROWS]}
    train(folder, data=data, output="tuned/", lora="rank=2", save_adapter="adapter", **FAST)
    assert list(safetensors.numpy.load_file("adapter/adapter_model.safetensors")) == [
        f"base_model.model.mix.lora_{side}.weight" for side in "AB"
    ]
    assert evaluate("tuned", data=data, quiet=True)["loss"] < evaluate(folder, data=data, quiet=True)["loss"]


@pytest.mark.parametrize(
    ("module", "inputs", "config", "message"),
    [
        ("body.second", 8, {}, "no layer of the model"),
        ("body.first", 7, {}, "do not fit"),
        ("body.first", 8, {"use_dora": True}, "use_dora"),
        ("body.first", 8, {"init_lora_weights": "pissa"}, "pissa"),
        ("body.first", 8, {"peft_type": "IA3"}, "Only LORA"),
        ("body.first", 8, {"r": "many"}, "damaged"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(module, inputs, config, message, tmp_path):
    tensors = {f"{module}.lora_A": normal(2, inputs), f"{module}.lora_B": normal(8, 2)}
    with pytest.raises(AutodiffError, match=message):
        export(
            two_layers(), adapter=peft_folder(tmp_path / "adapter", tensors, **config), output="tuned.onnx"
        )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"save_adapter": "adapter"}, "needs the adapters"),
        ({"save_adapter": "adapter.safetensors", "lora": "rank=2"}, "takes a folder"),
        ({"adapter": "missing"}, "takes a folder with"),
    ],
)
def test_wrong_flags_are_refused_before_training(flags, message, tmp_path):
    with pytest.raises(AutodiffError, match=message):
        tuned("tuned.onnx", **flags)
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]


ADAPTER = {"first.lora_A": normal(2, 8), "first.lora_B": np.zeros((8, 2), np.float32)}


def test_a_square_layer_of_gpt2_keeps_its_layout(tmp_path):
    text = """g (float[N, 8] x) => (float[N, 8] y) {
        h = MatMul(x, "first.weight")  y = Gemm(h, "c_proj.weight") }"""
    saved(text, **{"first.weight": np.eye(8, dtype=np.float32), "c_proj.weight": normal(8, 8)})
    folder = peft_folder(
        tmp_path / "in", ADAPTER | {"c_proj": normal(8, 8, seed=1)}, modules_to_save=["c_proj"]
    )
    export("model.onnx", adapter=folder, output="t.onnx")
    np.testing.assert_allclose(results("t.onnx"), X @ normal(8, 8, seed=1), atol=1e-5)


def test_a_table_that_is_also_the_head_is_overwritten_and_never_copied(tmp_path):
    text = """g (int64[N] ids) => (float[N, 5] y) { e = Gather("embed.weight", ids)
        h = MatMul(e, "first.weight")  y = Gemm<transB=1>(h, "embed.weight") }"""
    saved(text, **{"first.weight": normal(8, 8), "embed.weight": normal(5, 8)})
    data, flags = (
        {"ids": np.arange(5), "labels": np.arange(5)},
        {"lora": "r=2,target=first", "wrt": "embed.*"},
    )
    train("model.onnx", data=data, output="t.onnx", save_adapter="ours", **FAST | flags)
    assert json.loads((tmp_path / "ours/adapter_config.json").read_text())["modules_to_save"] is None
    export("model.onnx", adapter="ours", output="again.onnx")
    theirs = peft_folder(tmp_path / "theirs", ADAPTER | {"embed": normal(5, 8)}, modules_to_save=["embed"])
    with pytest.raises(AutodiffError, match="one tensor for its embeddings and its head"):
        export("model.onnx", adapter=theirs, output="t.onnx")
