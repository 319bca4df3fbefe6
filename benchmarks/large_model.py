"""Prints the time and peak memory of `autodiff train` for one LoRA step on a large int4 decoder.

The model has TinyLlama's sizes and random weights, in the operators that onnxruntime-genai's builder writes.
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx

WIDTH, HIDDEN, KEY_HEADS, HEAD, WORDS, BLOCK = 2048, 5632, 4, 64, 32000, 32
PRODUCTS = {
    "qkv": (WIDTH, WIDTH + 2 * KEY_HEADS * HEAD),
    "out": (WIDTH, WIDTH),
    "gate": (WIDTH, HIDDEN),
    "up": (WIDTH, HIDDEN),
    "down": (HIDDEN, WIDTH),
}
MODEL = """<ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1]>
decoder (int64[batch, tokens] input_ids, int64[batch, tokens] attention_mask)
    => (float[batch, tokens, {words}] logits) <int64 one = {{1}}, int64[1] axis = {{1}}> {{
    lengths = ReduceSum<keepdims=0>(attention_mask, axis)  ends = Sub(lengths, one)  last = Cast<to=6>(ends)
    sizes = Shape(attention_mask)  size = Gather(sizes, one)  longest = Cast<to=6>(size)
    x0 = Gather(table, input_ids)
    {layers}
    normed = SimplifiedLayerNormalization(x{count}, gain)  logits = {head} }}"""
LAYER = """
    a{n} = SimplifiedLayerNormalization(x{n}, gain)  qkv{n} = {qkv}
    b{n}, key{n}, value{n} = com.microsoft.GroupQueryAttention<num_heads=32, kv_num_heads=4, do_rotary=1>
        (qkv{n}, "", "", "", "", last, longest, cos, sin)
    out{n} = {out}  sum{n} = Add(x{n}, out{n})
    c{n} = SimplifiedLayerNormalization(sum{n}, gain)  gate{n} = {gate}  up{n} = {up}
    opening{n} = Sigmoid(gate{n})  silu{n} = Mul(gate{n}, opening{n})  d{n} = Mul(silu{n}, up{n})
    down{n} = {down}  x{next} = Add(sum{n}, down{n})"""


def write_model(folder: Path, layers: int, words: int, tokens: int) -> None:
    random, angles = np.random.default_rng(0), np.outer(range(tokens), 1e-4 ** np.linspace(0, 1, HEAD // 2))
    weights = {"cos": np.cos(angles), "sin": np.sin(angles), "gain": np.ones(WIDTH)}
    weights = {name: x.astype(np.float32) for name, x in weights.items()}
    weights["table"] = random.standard_normal((words, WIDTH), np.float32)

    def product(name: str, x: str, inputs: int, outputs: int) -> str:
        blocks = outputs, inputs // BLOCK
        weights[f"{name}_codes"] = random.integers(256, size=(*blocks, BLOCK // 2), dtype=np.uint8)
        weights[f"{name}_scales"] = random.choice(np.float32([-0.1, 0.1]) / inputs**0.5, blocks)
        settings = f"K={inputs}, N={outputs}, bits=4, block_size={BLOCK}, accuracy_level=4"
        return f"com.microsoft.MatMulNBits<{settings}>({x}, {name}_codes, {name}_scales)"

    def layer(n: int) -> str:
        operands = zip(PRODUCTS.items(), "abccd", strict=True)
        products = {role: product(f"{role}{n}", f"{x}{n}", *sizes) for (role, sizes), x in operands}
        return LAYER.format(n=n, next=n + 1, **products)

    body, head = "".join(map(layer, range(layers))), product("lm_head", "normed", WIDTH, words)
    model = onnx.parser.parse_model(MODEL.format(words=words, layers=body, count=layers, head=head))
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in weights.items())
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="model.onnx.data")
    ids = random.integers(words, size=(1, tokens))
    np.savez(folder / "data.npz", input_ids=ids, attention_mask=np.ones_like(ids), labels=ids)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, default in ("--layers", 22), ("--words", WORDS), ("--tokens", 256):
        parser.add_argument(flag, type=int, default=default, help=f"default: {default}")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        # In a process of its own, since a child's peak starts at its parent's size.
        sizes = options.layers, options.words, options.tokens
        (writer := multiprocessing.Process(target=write_model, args=(Path(scratch), *sizes))).start()
        writer.join()
        words = "train model.onnx --data data.npz -o tuned.onnx --lora rank=8 --threads 1 --strict"
        command = [sys.executable, "-m", "onnx_autodiff", *words.split(), "--loss", "cross-entropy,shift"]
        _, status, usage = os.wait4(subprocess.Popen(command, cwd=scratch).pid, 0)
    if status:
        sys.exit("autodiff train failed")
    count = options.layers * sum(a * b for a, b in PRODUCTS.values()) + WIDTH * options.words
    seconds, peak = usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024
    print(f"{count:,} int4 weights, {options.tokens} tokens: {seconds:.0f} CPU seconds, {peak:.0f} MiB")


if __name__ == "__main__":
    main()
