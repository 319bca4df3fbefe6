"""Forward and backward on the published all-MiniLM-L6-v2 file, beside its PyTorch original."""

import statistics
import time
from collections.abc import Callable

import numpy as np
import onnx
import torch
import transformers
from huggingface_hub import hf_hub_download

from onnx_autodiff import differentiate
from onnx_autodiff.compiler.manifest import Manifest
from onnx_autodiff.runtime.session import Session

BATCH, LENGTH, ROUNDS = 8, 64, 15


def cpu_seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def main() -> None:
    torch.set_num_threads(1)
    source = onnx.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    original = transformers.AutoModel.from_pretrained(
        "sentence-transformers/all-MiniLM-L6-v2", add_pooling_layer=False
    )
    started = time.perf_counter()
    compiled = differentiate(source)
    compile_seconds = time.perf_counter() - started
    manifest = Manifest.from_metadata({entry.key: entry.value for entry in compiled.metadata_props})
    session = Session(compiled.SerializeToString(), threads=1)

    rng = np.random.default_rng(0)
    tokens = rng.integers(1000, 9000, (BATCH, LENGTH))
    inputs = {
        "input_ids": tokens,
        "attention_mask": np.ones_like(tokens),
        "token_type_ids": np.zeros_like(tokens),
    }
    seed = rng.standard_normal((BATCH, LENGTH, original.config.hidden_size), np.float32)

    def ours() -> dict[str, np.ndarray]:
        return session.run(inputs | {manifest.seeds["last_hidden_state"]: seed})

    def theirs() -> None:
        original.zero_grad()
        output = original(**{name: torch.from_numpy(value) for name, value in inputs.items()})
        output.last_hidden_state.backward(torch.from_numpy(seed))

    theirs()
    results = ours()
    # The export renames and transposes weights, but keeps their values.
    pairs = [(weight.detach().numpy(), weight.grad.numpy()) for weight in original.parameters()]
    expected = {
        w.tobytes(): g for weight, gradient in pairs for w, g in [(weight.T, gradient.T), (weight, gradient)]
    }
    noise = 1e-5 * max(np.abs(gradient).max() for _, gradient in pairs)
    for tensor in source.graph.initializer:
        if tensor.name in manifest.gradients:
            want = expected[onnx.numpy_helper.to_array(tensor).tobytes()]
            got = results[manifest.gradients[tensor.name]]
            np.testing.assert_allclose(got, want, atol=2e-3 * np.abs(want).max() + noise, err_msg=tensor.name)

    ratio = statistics.median(cpu_seconds(ours) / cpu_seconds(theirs) for _ in range(ROUNDS))
    print(f"{len(manifest.gradients)} gradients agree; compiled in {compile_seconds:.1f} s")
    print(f"MiniLM, {BATCH} x {LENGTH}, forward and backward: {ratio:.2f} of PyTorch eager's time")


if __name__ == "__main__":
    main()
