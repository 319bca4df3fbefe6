import pytest

from onnx_autodiff import AutodiffError
from onnx_autodiff.runtime.engine import builds, providers
from onnx_autodiff.runtime.engine.providers import find_provider
from onnx_autodiff.runtime.jobs.requests import Training


@pytest.fixture
def with_cuda(monkeypatch):
    """A build that lists CUDA. Returns the calls to `preload_dlls`."""
    calls = []
    monkeypatch.setattr(
        providers, "_built_in", lambda: {"cuda": "CUDAExecutionProvider", "cpu": providers.CPU}
    )
    monkeypatch.setattr(providers.onnxruntime, "preload_dlls", lambda: calls.append(1))
    return calls


def test_options_and_the_device_reach_the_provider(with_cuda):
    provider = find_provider("CUDA, device_id=2, use_tf32=0", local_rank=1)
    assert (provider.options, provider.memory, provider.memory_id) == (
        {"use_tf32": "0", "device_id": "2"},
        "cuda",
        2,
    )
    assert with_cuda


def test_each_rank_of_a_machine_gets_its_own_device(with_cuda):
    assert [find_provider("cuda", rank).memory_id for rank in range(3)] == [0, 1, 2]
    assert find_provider("cuda", 1).options == {"device_id": "1"}
    assert not find_provider("cpu", 1).options


@pytest.mark.parametrize(
    ("text", "message"), [("cpu,fast", "'fast' has no value"), ("cpu,device_id=-1", "from 0 up")]
)
def test_bad_settings_are_named(text, message):
    with pytest.raises(AutodiffError, match=message):
        find_provider(text)


@pytest.mark.parametrize(
    ("installed", "advice"),
    [
        (["onnxruntime"], "Run: pip uninstall -y onnxruntime && pip install onnxruntime-gpu$"),
        (
            ["onnxruntime", "onnxruntime-gpu"],
            "over each other. Run: pip uninstall -y onnxruntime onnxruntime-gpu && .* onnxruntime-gpu$",
        ),
    ],
)
def test_the_advice_leaves_one_build(monkeypatch, installed, advice):
    monkeypatch.setattr(
        builds.importlib.metadata, "packages_distributions", lambda: {"onnxruntime": installed}
    )
    with pytest.raises(AutodiffError, match=advice):
        find_provider("cuda")


@pytest.mark.parametrize(
    ("flags", "tune"),
    [
        ({}, "cpu"),
        ({"provider": "cpu"}, "cpu"),
        ({"provider": "cuda"}, "gpu"),
        ({"provider": "cuda", "tune": "cpu"}, "cpu"),
    ],
)
def test_a_provider_implies_the_target(flags, tune):
    assert Training.parse(model="m", data="d", output="o", **flags).options.tune == tune
