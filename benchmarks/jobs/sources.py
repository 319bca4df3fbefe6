"""The published models of the jobs. Run with a folder, it exports the one for pictures there."""

import sys
from pathlib import Path

ENCODER, ENCODER_AS_ONNX = "sentence-transformers/all-MiniLM-L6-v2", "hf://Xenova/all-MiniLM-L6-v2"
CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
VISION = "microsoft/resnet-50"


def export_vision(folder: Path) -> None:
    import torch
    import transformers

    network = transformers.ResNetForImageClassification.from_pretrained(VISION).eval()
    for companion in network.config, transformers.AutoImageProcessor.from_pretrained(VISION):
        companion.save_pretrained(folder)
    names = {"input_names": ["pixel_values"], "output_names": ["logits"]}
    batched = {name: {0: "batch"} for name in ("pixel_values", "logits")}
    example = (torch.rand(2, 3, 224, 224),)
    torch.onnx.export(network, example, folder / "model.onnx", dynamo=False, dynamic_axes=batched, **names)


if __name__ == "__main__":
    export_vision(Path(sys.argv[1]))
