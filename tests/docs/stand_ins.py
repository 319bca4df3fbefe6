"""The files and names that a page expects its reader to bring."""

import json
import shutil
from pathlib import Path

import onnx
from docs.terminal import require
from folders import picture_folder
from published import model_folder
from support import LOCAL, normal, parse

from onnx_autodiff import train

_GPT = """gpt (int64[batch, tokens] ids) => (float[batch, tokens, 7] logits)
{ hidden = Gather(table, ids)  logits = MatMul(hidden, w) }"""
_BERT = """bert (int64[batch, tokens] ids, int64[batch, tokens] attention_mask)
=> (float[batch, tokens, 4] last_hidden_state) { last_hidden_state = Gather(table, ids) }"""
_HEADS = """heads (float[batch, 4] x) => (float[batch, 3] kind, float[batch, 4] box)
{ kind = MatMul(x, v)  box = MatMul(x, w) }"""
_ENERGY = """energy (float[atoms, 3] positions) => (float energy)
{ p = MatMul(positions, w)  h = Tanh(p)  energy = ReduceSum<keepdims=0>(h) }"""
_CUBE = f"""g (float[3] x) => (float[3] y) {{ p = Mul(x, w)  y = local.cube(p) }}
{LOCAL} cube (x) => (y) {{ square = Mul(x, x)  y = Mul(square, x) }}"""
# What TorchScript makes of a tied embedding and two fresh LayerNorms.
_PUBLISHED = """published (int64[batch, tokens] ids) => (float[batch, tokens, 7] logits) {
    a = Gather("emb.weight", ids)
    ["/n1/LayerNormalization"] b = LayerNormalization(a, "n1.weight", "n1.bias")
    ["/n2/LayerNormalization"] c = LayerNormalization(b, "n1.weight", "n1.bias")
    ["/head/MatMul"] logits = MatMul(c, "onnx::MatMul_30")
}"""


def _save(path, text, weights):
    model = parse(text)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in weights.items())
    onnx.save(model, path)


def write_files(page):
    table = normal(7, 4)
    match str(page):
        case "README.md":  # What its first command writes, which takes a download.
            train(
                model_folder("encoder"),
                data="examples/intents.csv",
                output="tuned/",
                no_check=True,
                quiet=True,
            )
        case "docs/jobs.md":
            model_folder("encoder", "minilm")
            model_folder("decoder", "smollm2")
            model_folder("vision", "resnet")
            for size in "small", "large":
                model_folder("encoder", size)
            Path("texts.csv").write_text("text\nWhere is my parcel?\nI forgot my password.\n")
            picture_folder(Path("photos"))
            shutil.copy("examples/intents.csv", "test.csv")
            turns = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]
            Path("chats.jsonl").write_text(json.dumps({"messages": turns}))
        case "docs/ci.md":
            Path("models").mkdir()
            shutil.copy("fixtures/digits.onnx", "models/model.onnx")
        case "docs/exporting.md":
            norm = {"n1.weight": 1 + 0 * normal(4), "n1.bias": 0 * normal(4)}
            _save("published.onnx", _PUBLISHED, {"emb.weight": table, **norm, "onnx::MatMul_30": table.T})
        case "docs/losses.md":
            _save("gpt.onnx", _GPT, {"table": table, "w": normal(4, 7)})
            _save("bert.onnx", _BERT, {"table": table})
            _save("heads.onnx", _HEADS, {"v": normal(4, 3), "w": normal(4, 4)})
        case "docs/operators.md":
            _save("energy.onnx", _ENERGY, {"w": normal(3, 4)})
        case "docs/stitching.md":
            _save("model.onnx", _CUBE, {"w": normal(3)})


def names_for(source):
    """What a Python block reads without defining it."""
    if "torch.onnx.export" not in source:
        return {}
    require(packages=["torch"] if "dynamo=False" in source else ["torch", "onnxscript"])
    import torch

    class Network(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.linear = torch.nn.Embedding(7, 4), torch.nn.Linear(3, 4)

        def forward(self, x, ids):
            return self.linear(x) + self.embedding(ids).mean(1)

    return {"torch": torch, "model": Network(), "x": torch.ones(2, 3), "ids": torch.ones(2, 5).long()}
