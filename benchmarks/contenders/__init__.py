"""Who is measured. Each contender is a module that a worker process imports.

`prepare(case)`, where there is one, runs first and in another process. `load(case)` returns a function that
does the job once. It returns the loss, and whatever `dict` can turn into gradients by name, so that copying
them may wait until they are checked. A step with an optimizer returns no gradients.
"""

from dataclasses import dataclass
from importlib.metadata import version

from workloads import MEMORY_BUDGET


@dataclass(frozen=True)
class Contender:
    title: str
    module: str
    # How its gradients are named: "onnx" or "torch". The floor has none.
    naming: str | None = "onnx"
    prepares: bool = True
    # For an environment of its own. A bare name takes the version that is installed here.
    requirements: tuple[str, ...] = ()
    # The time of one call counts this often.
    passes: int = 1

    def pinned_requirements(self) -> list[str]:
        return [name if "==" in name else f"{name}=={version(name)}" for name in self.requirements]


CONTENDERS = {
    "ours": Contender("onnx-autodiff", "contenders.ours"),
    "budget": Contender(f"onnx-autodiff, `--memory-budget {MEMORY_BUDGET}`", "contenders.budget"),
    "eager": Contender("PyTorch eager", "contenders.eager", "torch", prepares=False),
    "compile": Contender("torch.compile", "contenders.inductor", "torch", prepares=False),
    "ort-training": Contender(
        "onnxruntime-training",
        "contenders.ort_training",
        requirements=("onnxruntime-training==1.19.2", "numpy==1.26.4", "onnx==1.16.2"),
    ),
    "onnx-ad": Contender(
        "onnx-ad", "contenders.onnx_ad", requirements=("onnx-ad==0.3.0", "numpy", "onnx", "onnxruntime")
    ),
    "floor": Contender("3 forward passes", "contenders.floor", None, prepares=False, passes=3),
}
