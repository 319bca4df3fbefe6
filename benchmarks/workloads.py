"""What is measured. Every worker imports this file, so it needs nothing but NumPy."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

Arrays = dict[str, np.ndarray]

JOBS = {"gradients": "Forward and backward", "step": "Step with AdamW"}
# Small, so that a thousand steps on one batch leave the model, and so its speed, much as it was.
LEARNING_RATE = 1e-5
LORA_RANK, LORA_ALPHA = 8, 16
MEMORY_BUDGET = 0.25
IGNORED_LABEL = -100
OPSET = 17  # onnxruntime-training reads it too.


@dataclass(frozen=True)
class Workload:
    title: str
    network: str
    shape: tuple[int, ...]
    loss: str = "cross-entropy"
    # Further keywords for `differentiate`.
    options: dict[str, str] = field(default_factory=dict)

    def flat_labels(self, target: np.ndarray) -> np.ndarray:
        """Return one label for each row of logits. A language model's are its tokens, shifted by one."""
        if "shift" in self.loss:
            target = np.pad(target[:, 1:], [(0, 0), (0, 1)], constant_values=IGNORED_LABEL)
        return target.reshape(-1)


IMAGES = (8, 3, 112, 112)
WORKLOADS = {
    "mlp": Workload("MLP 784-256-256-10, batch 64", "mlp", (64, 784)),
    "minilm": Workload("Published MiniLM, 8 x 64", "minilm", (8, 64), "mse"),
    "resnet-frozen": Workload("ResNet-18, 8 x 112 x 112, frozen BatchNorm", "resnet", IMAGES),
    "resnet-train": Workload(
        "ResNet-18, 8 x 112 x 112, training BatchNorm", "resnet", IMAGES, options={"batch_norm": "train"}
    ),
    "gpt2-lora": Workload(
        f"distilgpt2 with LoRA rank {LORA_RANK}, 4 x 128",
        "gpt2",
        (4, 128),
        "cross-entropy,shift=1",
        {"lora": f"rank={LORA_RANK},alpha={LORA_ALPHA},target=*.h.*"},
    ),
    "mobilenet": Workload("MobileNetV2, 8 x 112 x 112, frozen BatchNorm", "mobilenet", IMAGES),
    "lstm": Workload("Two-layer LSTM, 256 wide, 32 x 64 steps", "lstm", (32, 64, 256), "mse"),
    "memory": Workload("Published MiniLM, 32 x 256", "minilm", (32, 256), "mse"),
}


@dataclass(frozen=True)
class Case:
    """One job on one workload, and the files that go with it."""

    name: str
    job: str
    threads: int
    cache: str
    # Holds what must not outlive a run, such as the models that we compile.
    scratch: str

    @property
    def workload(self) -> Workload:
        return WORKLOADS[self.name]

    @property
    def folder(self) -> Path:
        return Path(self.cache, "workloads", self.name)

    @property
    def model(self) -> Path:
        return self.folder / "model.onnx"

    @property
    def adapted_model(self) -> Path:
        """The export with its adapters, if it has any, for peers that cannot add them."""
        return self.folder / "adapted.onnx" if "lora" in self.workload.options else self.model

    def arrays(self, name: str) -> Arrays:
        with np.load(self.folder / f"{name}.npz") as archive:
            return dict(archive)

    def batch(self) -> tuple[Arrays, np.ndarray]:
        """Return the model's inputs, and the target."""
        inputs = self.arrays("batch")
        return inputs, inputs.pop("target")

    def trained(self) -> list[str]:
        """Return the initializers of `adapted_model` that get a gradient."""
        with np.load(self.folder / "onnx-gradients.npz") as archive:
            return archive.files
