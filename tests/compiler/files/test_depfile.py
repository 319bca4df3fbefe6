import os
import shutil
import subprocess
from pathlib import Path

import pytest

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.files.depfile import make_rule


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
@pytest.mark.parametrize(
    "name", ["my modèle", "$(error x).bin", "a#b", "a:b", "a=b", "100%", "a[1]*?", "export"]
)
def test_make_reads_the_name_as_it_is(tmp_path, name):
    def is_up_to_date():
        done = subprocess.run(["make", "--question", "out"], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode in (0, 1), done.stderr
        return done.returncode == 0

    (tmp_path / "Makefile").write_bytes(make_rule([Path("out")], [Path(name)]) + b"out:\n\ttouch out\n")
    for path in tmp_path / name, tmp_path / "out":
        path.touch()
    assert is_up_to_date()
    os.utime(tmp_path / "out", (0, 0))
    assert not is_up_to_date()


@pytest.mark.parametrize("name", ["a\nb", "a;b", "a|b", "library(member)"])
def test_what_make_cannot_quote_is_refused(name):
    with pytest.raises(AutodiffError, match="--depfile"):
        make_rule([Path("out")], [Path(name)])
