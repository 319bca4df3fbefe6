"""Runs one trial on OpenVINO's CPU plugin: python on_openvino.py TRIAL_FOLDER"""

import json
import re
import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

# Importing openvino reports to Google Analytics, unless this package is missing. Only the package's recent
# releases heed OPENVINO_TELEMETRY_OPTOUT, and the other way to decline is a file in the user's home.
sys.modules["openvino_telemetry"] = None

import openvino  # noqa: E402

# It would otherwise compute in bfloat16 or float16 where the processor can. The number of threads is left
# alone, because with one, a node that fails raises no error.
SETTINGS = {"INFERENCE_PRECISION_HINT": "f32"}
_SOURCE_LOCATION = re.compile(r"(Exception from|Check '.*' failed at) \S+:\d+:")


def run(folder: Path, model: str, data: list[str], runs: int, state: dict[str, str]) -> None:
    compiled = openvino.Core().compile_model(model, "CPU", SETTINGS)
    carried = {}
    for i in range(runs):
        found = compiled(load_file(folder / f"in{i}.safetensors") | carried)
        results = {name: np.array(x, order="C") for port, x in found.items() for name in port.names}
        save_file(results, folder / f"out{i}.safetensors")
        carried = {name: results[output] for name, output in state.items()}


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    try:
        run(folder, **json.loads((folder / "trial.json").read_text()))
    except Exception as error:  # OpenVINO's errors share no other base class.
        sys.exit(" ".join(_SOURCE_LOCATION.sub("", str(error)).split()))
