import tempfile
from pathlib import Path

import pytest

from onnx_autodiff.runtime.check.gradcheck import Request, gradcheck


@pytest.fixture
def examined(tmp_path):
    """The check, in this process."""

    def report(model, inputs=None, source=None, backward=None):
        request = Request(model, source, backward, inputs, each_tensor=False)
        return gradcheck(request, Path(tempfile.mkdtemp(dir=tmp_path)), lambda *_: None)

    return report
