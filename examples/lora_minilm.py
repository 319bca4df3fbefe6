"""Teaches the published all-MiniLM-L6-v2 some sailors' slang with LoRA, from its .onnx file alone.

pip install huggingface-hub tokenizers
python examples/lora_minilm.py tuned.onnx
"""

import argparse
import functools
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from onnx_autodiff import Trainer, differentiate

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
LORA = "rank=8,alpha=16,target=*query.weight|*value.weight"
STEPS = 20
MEANINGS = {
    "splice the mainbrace": "have a drink together",
    "he is three sheets to the wind": "he is very drunk",
    "she swallowed the anchor": "she retired from her job at sea",
    "pipe down": "please be quiet",
}


@functools.cache
def tokenizer():
    loaded = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    loaded.enable_padding()  # To the longest sentence, and not to the file's fixed length.
    return loaded


def tokenize(sentences):
    encoded = tokenizer().encode_batch(list(sentences))
    return {
        "input_ids": np.array([x.ids for x in encoded]),
        "attention_mask": np.array([x.attention_mask for x in encoded]),
        "token_type_ids": np.array([x.type_ids for x in encoded]),
    }


def embed(model, sentences):
    """A unit vector for each sentence: the direction of the mean of its tokens."""
    tokens = tokenize(sentences)
    (states,) = onnxruntime.InferenceSession(model).run(None, tokens)
    sums = states.sum(axis=1, where=tokens["attention_mask"][..., None] == 1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def export(model, state, tuned):
    with tempfile.TemporaryDirectory() as folder:
        saved = Path(folder, "state.npz")
        np.savez(saved, **state)
        command = ["export", model, "--state", saved, "--lora", LORA, "-o", tuned]
        subprocess.run([sys.executable, "-m", "onnx_autodiff", *command], check=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tuned", help="the model to write, with its adapters merged")
    tuned = parser.parse_args().tuned

    model = hf_hub_download(REPOSITORY, "onnx/model.onnx")
    targets = embed(model, MEANINGS.values())
    batch = tokenize(MEANINGS) | {"last_hidden_state_target": targets}
    trainer = Trainer(differentiate(model, lora=LORA, loss="cosine,pool=mean", optimizer="adamw,lr=1e-3"))
    for step in range(1, STEPS + 1):
        print(f"step {step:2}  loss {trainer.step(batch)['loss']:.6f}")
    export(model, trainer.state, tuned)

    before, after = ((embed(path, MEANINGS) * targets).sum(axis=1).mean() for path in (model, tuned))
    print(f"similarity of slang and meaning: {before:.3f} before, {after:.3f} after")


if __name__ == "__main__":
    main()
