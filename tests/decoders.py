"""A small decoder in the form that onnxruntime-genai's builder writes, and batches for it."""

import numpy as np
import onnx
from support import normal, parse

from onnx_autodiff.compiler.files.load import load_model
from onnx_autodiff.compiler.files.save import to_proto
from onnx_autodiff.compiler.options import Feeding, Options
from onnx_autodiff.passes.pipeline import compile_source

WIDTH = 64
CACHE = ("past_key", "past_value")
_ATTENTION = "com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=1, do_rotary=1{}>"
_GRAPH = """decoder (int64[batch, tokens] input_ids, int64[batch, total] attention_mask,
        float[batch, 1, past, 32] past_key, float[batch, 1, past, 32] past_value)
    => (float[batch, tokens, {words}] logits, float[batch, 1, total, 32] present_key) {{
    axis = Constant<value_ints=[1]>()  one = Constant<value_int=1>()
    lengths = ReduceSum<keepdims=0>(attention_mask, axis)  before = Sub(lengths, one)
    last = Cast<to=6>(before)
    sizes = Shape(attention_mask)  size = Gather(sizes, one)  longest = Cast<to=6>(size)
    embedded = Gather(table, input_ids)  {embedding}
    packed = MatMul(x, qkv)
    attended, present_key, present_value = {attention}
        (packed, "", "", past_key, past_value, last, longest, cos, sin)
    projected = MatMul(attended, out)  residual = Add(x, projected)
    normed = LayerNormalization(residual, gain)  up = MatMul(normed, wide)  bent = Tanh(up)  {tail}
    logits = MatMul(hidden, head) }}"""


def decoder(words=50, attention="", embedding="x = Identity(embedded)", tail="hidden = Identity(bent)"):
    text = _GRAPH.format(words=words, attention=_ATTENTION.format(attention), embedding=embedding, tail=tail)
    angles = np.arange(64)[:, None] * 0.7 ** np.arange(16)
    shapes = {"qkv": (WIDTH, 128), "out": (WIDTH, WIDTH), "wide": (WIDTH, 96), "head": (96, words)}
    weights = {name: normal(*shape) / 8 for name, shape in shapes.items()}
    weights |= {"table": normal(words, WIDTH), "gain": 1 + normal(WIDTH) / 9}
    weights |= {"cos": np.cos(angles).astype(np.float32), "sin": np.sin(angles).astype(np.float32)}
    model = parse(text, opset=21)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in weights.items())
    return model


def batch(shared=4, lengths=(9, 7, 8), labelled_from=5):
    """Right-padded examples whose first `shared` tokens are the same."""
    ids = np.random.default_rng(0).integers(0, 40, (len(lengths), max(lengths)))
    ids[:, :shared] = ids[0, :shared]
    positions = np.arange(ids.shape[1])
    mask = positions < np.array(lengths)[:, None]
    labels = np.where(mask & (positions >= labelled_from), ids, -100)
    cache = dict.fromkeys(CACHE, np.zeros((len(ids), 1, 0, 32), np.float32))
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64), "logits_target": labels} | cache


def compiled(model, feeding=None, **flags):
    """What a job with this `feeding` compiles."""
    flags = {"loss": "cross-entropy,of=logits,shift", "feeding": feeding} | flags
    return compile_source(load_model(model), Options.parse(**flags))


def proto(model, feeding=None, **flags):
    result = to_proto(compiled(model, feeding, **flags).model)
    onnx.checker.check_model(result)
    return result


FEEDING = Feeding(empty=CACHE)
