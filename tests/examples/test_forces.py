import numpy as np
import pytest
from support import normal


def closed_form(positions):
    offsets = positions[:, None].astype(np.float64) - positions
    r = np.linalg.norm(offsets, axis=2)
    np.fill_diagonal(r, np.inf)
    return 2 * (r**-12 - r**-6).sum(), ((48 * r**-14 - 24 * r**-8)[..., None] * offsets).sum(axis=1)


@pytest.mark.parametrize("atoms", [2, 8])
def test_forces_match_the_closed_form(script, atoms):
    positions = (1.2 * np.array(list(np.ndindex(2, 2, 2))[:atoms]) + 0.1 * normal(atoms, 3)).astype("f")
    got = script("forces.py").force_field()(positions)
    for ours, exact in zip(got, closed_form(positions), strict=True):
        np.testing.assert_allclose(ours, exact, atol=1e-5 * np.abs(exact).max())


def test_four_atoms_settle_into_a_tetrahedron(script):
    energy = float(script("forces.py").printed[-1].split()[-1])
    assert energy == pytest.approx(-6, abs=1e-3)  # Six pairs, each at the bottom of its well.
