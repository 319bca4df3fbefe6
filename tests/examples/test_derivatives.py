from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("matplotlib")


def test_the_asymmetric_stretch_of_water_matches_the_closed_form(script):
    example = script("normal_modes.py", "modes.png")
    wavenumbers, motions = example.normal_modes()
    oxygen, hydrogen, _ = example.MASSES
    exact = example.WAVENUMBER * np.sqrt(8.45 * (1 / hydrogen + 2 * np.sin(example.HALF_ANGLE) ** 2 / oxygen))
    assert wavenumbers[2] == pytest.approx(exact, rel=1e-4)
    np.testing.assert_allclose(example.MASSES @ motions, 0, atol=1e-4)  # The centre of mass stays.
    assert Path("modes.png").stat().st_size


def test_most_of_the_largest_gradients_are_those_of_spoilt_labels(script):
    assert int(script("mislabelled.py", "found.png").printed[0].split()[0]) >= 24
