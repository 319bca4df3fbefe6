"""A training loop with nothing but onnxruntime and numpy. It reads the same in any other language.

autodiff fixtures/digits.onnx -o step.onnx --loss cross-entropy --optimizer adamw,lr=3e-3
python examples/plain_loop.py step.onnx fixtures/digits_train.npz state.npz
autodiff export fixtures/digits.onnx --state state.npz -o tuned.onnx
"""

import argparse
import json

import numpy as np
import onnxruntime

EPOCHS, BATCH_SIZE = 5, 32
TYPES = {"tensor(float)": np.float32, "tensor(int64)": np.int64}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", help="a model compiled with --loss and --optimizer")
    parser.add_argument("data", help="an .npz file with an array for each input and target")
    parser.add_argument("state", help="the .npz file to write")
    arguments = parser.parse_args()

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3  # It would warn about each optional input.
    session = onnxruntime.InferenceSession(arguments.step, options)
    manifest = json.loads(session.get_modelmeta().custom_metadata_map["autodiff"])
    following = manifest["state"]
    # The weights have defaults in the file. State that must be fed starts as zeros.
    state = {x.name: np.zeros(x.shape, TYPES[x.type]) for x in session.get_inputs() if x.name in following}

    data = dict(np.load(arguments.data))
    examples = len(next(iter(data.values())))
    random = np.random.default_rng(0)
    for epoch in range(1, EPOCHS + 1):
        order, losses = random.permutation(examples), []
        for start in range(0, examples, BATCH_SIZE):
            batch = {name: array[order[start : start + BATCH_SIZE]] for name, array in data.items()}
            loss, *values = session.run([manifest["loss"], *following.values()], batch | state)
            state = dict(zip(following, values, strict=True))
            losses.append(loss)
        print(f"epoch {epoch}  loss {np.mean(losses):.4f}")
    np.savez(arguments.state, **state)


if __name__ == "__main__":
    main()
