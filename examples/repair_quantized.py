"""Wins back some of what MiniLM loses in 4 bits, with the float model as its teacher and no labels.

python examples/repair_quantized.py

The sentences are those of the language reference that comes with Python. Use your own domain's instead.
"""

import random
import re
from pydoc_data.topics import topics

from huggingface_hub import hf_hub_download
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

from onnx_autodiff import evaluate, train

REPOSITORY = "Xenova/all-MiniLM-L6-v2"

quantizer = MatMulNBitsQuantizer(
    hf_hub_download(REPOSITORY, "onnx/model.onnx"), block_size=32, is_symmetric=True
)
quantizer.process()
quantizer.model.save_model_to_file("int4.onnx")

prose = " ".join(" ".join(topics.values()).split())
sentences = sorted(set(re.findall(r"(?<=\. )[A-Z][^.=>|]{20,150}\.", prose)))
random.Random(0).shuffle(sentences)
held_out, seen = {"text": sentences[:200]}, {"text": sentences[200:]}

float_model = {"teacher": f"hf://{REPOSITORY}", "processor": f"hf://{REPOSITORY}"}
train("int4.onnx", quantized="train", data=seen, output="repaired.onnx", epochs=3, **float_model)
before, after = (evaluate(x, data=held_out, **float_model)["loss"] for x in ("int4.onnx", "repaired.onnx"))
print(f"Mean squared distance to the float model: {before:.5f} before, {after:.5f} after")
