"""Prints a pip constraint for each lower bound in pyproject.toml, which pins the package to that bound."""

import tomllib
from itertools import chain
from pathlib import Path

project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())["project"]
for requirement in chain(project["dependencies"], *project["optional-dependencies"].values()):
    if ">=" in requirement:
        print(requirement.replace(">=", "=="))
# These come with onnx, and the compiler meets their classes. They are the oldest that our oldest onnx allows.
print("protobuf==4.25.1")
print("ml-dtypes==0.5.0")
