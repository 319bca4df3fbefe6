"""What Windows does differently, played on this system."""

import os
import shutil
import stat
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import normal, parse

from onnx_autodiff import evaluate, train
from onnx_autodiff.compiler.files.atomic import staged


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_no_scratch_file_is_left_where_a_mapped_file_cannot_be_removed(tmp_path, monkeypatch):
    remove, refused = shutil.rmtree, []

    def unless_mapped(folder, *arguments, **keywords):
        if str(folder) in Path("/proc/self/maps").read_text():
            refused.append(folder)
        else:
            remove(folder, *arguments, **keywords)

    (scratch := tmp_path / "temp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    monkeypatch.setattr(shutil, "rmtree", unless_mapped)
    model = parse("""g (float[N, 2] x, int64[N] i) => (float[N, 2] y) <float[2] w = {1, 2}> {
        z = Mul(x, w)  t = Gather(table, i)  u = Add(z, t)  y = Tanh(u) }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(normal(300_000, 2), "table"))
    onnx.save(model, tmp_path / "model.onnx")
    data = {"x": normal(8, 2), "i": np.arange(8), "y_target": normal(8, 2, seed=1)}
    train(
        tmp_path / "model.onnx", data=data, output=tmp_path / "tuned.onnx", wrt="w", validate=0.25, quiet=True
    )
    evaluate(tmp_path / "tuned.onnx", data=data, quiet=True)
    assert refused
    assert not list(scratch.iterdir())


@pytest.mark.skipif(sys.platform == "win32", reason="it reads the mode")
def test_drafts_lie_in_no_private_folder_whose_acl_they_would_keep(tmp_path):
    """Python gives an owner-only ACL to a folder that is made with mode 700."""
    previous = os.umask(0o022)
    try:
        with staged([tmp_path / "out"], inputs=[]) as drafts:
            assert stat.S_IMODE(drafts[tmp_path / "out"].parent.stat().st_mode) == 0o755
    finally:
        os.umask(previous)
