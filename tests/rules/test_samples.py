import pytest
from sampling import table
from support import assert_gradients_match, compile_model, manifest

ROWS = [pytest.param(row, id=f"{family}: {row}") for family, rows in table().items() for row in rows]


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("sample", ROWS)
def test_first_and_second_derivatives(sample, dynamic):
    source = sample.model(dynamic)
    first = compile_model(source, wrt=sample.wrt, **sample.options)
    feeds = assert_gradients_match(source, first, sample.values, sample.step)

    listed = manifest(first)
    wrt, of = [*sample.wrt, *listed["seeds"].values()], list(listed["gradients"].values())
    second = compile_model(first, wrt=wrt, of=of, allow_unused=True)
    assert_gradients_match(first, second, feeds, sample.step, directions=1)
