"""The keys that each command prints under `--json`, as paths such as `check.tensors.*.verdict`."""

import contextlib
import io
import json
import tempfile

import numpy as np
import onnx
from support import LOCAL, normal, parse

from onnx_autodiff.cli.main import main

# It has a function, a copied weight, a shared one and an unused one, so that no list or map is empty.
MODEL = f"""g (float[N, 2] x) => (float[N, 2] y)
<float[2, 2] w = {{1, 2, 3, 4}}, float[2, 2] copy = {{1, 3, 2, 4}}, float[2] b = {{0.5, -0.7}},
 float[2, 2] unused = {{5, 6, 7, 9}}>
{{ p = Gemm(x, w, b)  a = local.Squash(p)  q = Gemm(a, copy, b)  y = Sin(q) }}
{LOCAL} Squash (p) => (q) {{ q = Tanh(p) }}"""
BLOCKED = "g (float[N] x) => (float[N] y) { y = local.Unknown(x) }"
RUNS = [
    "compile model.onnx -o train.onnx",
    "compile model.onnx -o tied.onnx --tie w=copy --untie b --no-check",
    "compile model.onnx -o zeros.onnx --allow-unused",
    "compile blocked.onnx -o none.onnx",
    "check train.onnx",
    "inspect model.onnx",
    "inspect model.onnx --tie w=copy --untie b",
    "inspect blocked.onnx",
    "ops Relu",
    "train model.onnx --data data.npz --validate data.npz --checkpoint run -o tuned.onnx",
    "export model.onnx --state run -o tuned.onnx",
]
# The keys of these are the model's own names.
MAPS = {"aliases", "copies", "doubtful", "gradients", "left_out", "opsets", "seeds", "shared", "tensors"}
MAPS |= {"tied", "untied"}


def paths(value, prefix="", is_map=False):
    if isinstance(value, list):
        for entry in value:
            yield from paths(entry, f"{prefix}[]")
    elif isinstance(value, dict):
        for key, entry in value.items():
            path = f"{prefix}.{'*' if is_map else key}"
            yield path[1:]
            yield from paths(entry, path, key in MAPS and not is_map)


def json_facts():
    found = {}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        onnx.save(parse(MODEL), "model.onnx")
        onnx.save(parse(BLOCKED), "blocked.onnx")
        np.savez("data.npz", x=normal(4, 2), labels=np.array([0, 1, 1, 0]))
        for run in RUNS:
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                main([*run.split(), "--json", "--quiet"])
            keys = found.setdefault(f"autodiff {run.split()[0]} --json", {})
            keys |= dict.fromkeys(paths(json.loads(printed.getvalue())))
    return {part: list(keys) for part, keys in found.items()}
