"""transformers.js loads a tuned folder, and its pipeline answers with the names of the labels."""

import csv
import json
import shutil
import subprocess
from pathlib import Path

import onnx
import pytest

from onnx_autodiff.cli.main import main
from onnx_autodiff.compiler.hub.location import locate

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("npm"), reason="needs npm")]

MODEL = "hf://Xenova/all-MiniLM-L6-v2"
ROWS = {
    "Will it rain tomorrow?": "weather",
    "A storm is coming in from the west.": "weather",
    "How cold does it get tonight?": "weather",
    "The forecast promises sunshine all week.": "weather",
    "How long should I boil an egg?": "cooking",
    "Fry the onions in butter until they are soft.": "cooking",
    "This soup needs more salt.": "cooking",
    "Bake the bread for forty minutes.": "cooking",
    "When does the next train leave?": "travel",
    "I would like a window seat on the flight.": "travel",
    "Book a hotel near the station.": "travel",
    "Do I need a visa for that trip?": "travel",
}
PROGRAM = """
import { env, pipeline } from "@huggingface/transformers";

const [folder, ...texts] = process.argv.slice(2);
env.allowRemoteModels = false;
const options = { dtype: "fp32", session_options: { intraOpNumThreads: 1 } };
const classify = await pipeline("text-classification", folder, options);
console.log(JSON.stringify(await classify(texts)));
"""


@pytest.fixture(scope="module")
def classify(tmp_path_factory):
    """The package holds the CPU's binaries; its install scripts would fetch others."""
    home = tmp_path_factory.mktemp("node")
    flags = "--ignore-scripts", "--no-package-lock", "--no-audit", "--no-fund"
    subprocess.run(["npm", "install", "--prefix", home, *flags, "@huggingface/transformers"], check=True)
    (home / "classify.mjs").write_text(PROGRAM)

    def classify(folder):
        printed = subprocess.check_output(["node", home / "classify.mjs", Path(folder).resolve(), *ROWS])
        return [answer["label"] for answer in json.loads(printed)]

    return classify


def with_external_data(model):
    location = locate(model)
    shutil.copytree(location.root, "source")
    proto = onnx.load("source/onnx/model.onnx")
    onnx.save(proto, "source/onnx/model.onnx", save_as_external_data=True, location="model.onnx_data")
    return "source"


@pytest.mark.parametrize("external", [False, True], ids=["one file", "external data"])
def test_the_pipeline_gives_the_names_of_the_labels(classify, tmp_path, monkeypatch, external):
    monkeypatch.chdir(tmp_path)
    with open("rows.csv", "w", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *ROWS.items()])
    model = with_external_data(MODEL) if external else MODEL
    flags = "--epochs", "10", "--batch-size", "4", "--threads", "1", "--no-check"
    assert main(["train", model, "--data", "rows.csv", "-o", "tuned/", *flags]) == 0
    assert Path("tuned/onnx/model.onnx_data").exists() == external
    assert classify("tuned") == list(ROWS.values())
