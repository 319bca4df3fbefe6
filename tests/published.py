"""Tiny models in the hub's layout, and tables to train them on."""

import csv
from pathlib import Path

import numpy as np
import onnx
from folders import SENTENCES, byte_level_folder, image_processor_folder, wordpiece_folder, write_json
from support import normal, parse, runner

WIDTH = 8
LABELS = ["rate", "card", "age"]
ROWS = [
    {"text": text, "label": label}
    for text, label in zip(SENTENCES, ["card", "card", "rate", "age", "rate", "age"], strict=True)
]
_TOKENS = "int64[batch, tokens] input_ids, int64[batch, tokens] attention_mask"
_EMBEDDED = """axis = Constant<value_ints=[1]>()  last = Constant<value_ints=[2]>()
    embedded = Gather(table, input_ids)
    real = Cast<to=1>(attention_mask)  column = Unsqueeze(real, last)  kept = Mul(embedded, column)"""
_ENCODED = f"""{_EMBEDDED}
    total = ReduceSum(kept, axis)  count = ReduceSum(column, axis)  mean = Div(total, count)
    mixed = MatMul(mean, mix)  residual = Add(embedded, mixed)
    last_hidden_state = LayerNormalization(residual, gain)"""
_CLASSIFIED = """place = Constant<value_int={}>()
    token = Gather<axis=1>(last_hidden_state, place)  logits = Gemm(token, head, bias)"""
_GRAPHS = {
    "encoder": f"({_TOKENS}) => (float[batch, tokens, {WIDTH}] last_hidden_state) {{ {_ENCODED} }}",
    "classifier": f"({_TOKENS}) => (float[batch, 3] logits) {{ {_ENCODED} {_CLASSIFIED.format(0)} }}",
    "last_token": f"({_TOKENS}) => (float[batch, 3] logits) {{ {_ENCODED} {_CLASSIFIED.format(-1)} }}",
    "masked": f"""({_TOKENS}) => (float[batch, tokens, 320] logits)
        {{ {_ENCODED} logits = MatMul(last_hidden_state, words) }}""",
    "decoder": f"""({_TOKENS}, int64[batch, tokens] position_ids, float[batch, past_length, {WIDTH}] past_0)
        => (float[batch, tokens, 320] logits, float[batch, total, {WIDTH}] present_0) {{ {_EMBEDDED}
        present_0 = Concat<axis=1>(past_0, kept)  earlier = ReduceSum(past_0, axis)
        time = Constant<value_int=1>()  running = CumSum(kept, time)  context = Add(running, earlier)
        mixed = MatMul(context, mix)  placed = Gather(positions, position_ids)
        residual = Sum(embedded, mixed, placed)
        hidden = LayerNormalization(residual, gain)  logits = MatMul(hidden, words) }}""",
    "vision": """(float[batch, 3, 8, 8] pixel_values) => (float[batch, 3] logits) {
        maps = Conv(pixel_values, kernels)  bent = Tanh(maps)  pooled = GlobalAveragePool(bent)
        features = Flatten(pooled)  logits = Gemm(features, head, bias) }""",
}
WEIGHTS = {
    "table": normal(320, WIDTH),
    "words": normal(320, WIDTH).T.copy(),
    "positions": normal(128, WIDTH),
    "mix": normal(WIDTH, WIDTH) / 3,
    "gain": 1 + normal(WIDTH) / 9,
    "kernels": normal(WIDTH, 3, 3, 3) / 5,
    "head": normal(WIDTH, 3),
    "bias": normal(3),
}


def model_folder(kind, folder=None, **config):
    folder, model = Path(folder or kind), parse(f"{kind} {_GRAPHS[kind]}")
    read = {name for node in model.graph.node for name in node.input}
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(x, k) for k, x in WEIGHTS.items() if k in read
    )
    if "head" in read:
        config = {"id2label": dict(enumerate(LABELS))} | config
    write_json(folder / "config.json", hidden_size=WIDTH, **{"tie_word_embeddings": False} | config)
    companions = {
        "vision": image_processor_folder,
        "decoder": byte_level_folder,
        "masked": byte_level_folder,
    }.get(kind, wordpiece_folder)
    companions(folder)
    (folder / "onnx").mkdir()
    onnx.save(model, folder / "onnx" / "model.onnx")
    return folder


def write_table(path, rows):
    with open(path, "w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def read_table(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def token_ids(folder, text):
    from tokenizers import Tokenizer

    return Tokenizer.from_file(str(Path(folder, "tokenizer.json"))).encode(text).ids


def run_alone(folder, ids):
    """The model's first output for one example, with no padding."""
    ids = np.array([ids])
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": np.arange(ids.size)[None]}
    model = onnx.load(Path(folder, "onnx", "model.onnx"))
    return runner(model)(feeds | {"past_0": np.zeros((1, 0, WIDTH), np.float32)})[model.graph.output[0].name][
        0
    ]


def log_softmax(logits):
    return logits - np.log(np.exp(logits.astype(float)).sum(-1, keepdims=True))
