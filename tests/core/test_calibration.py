"""A quick form of `make calibrate`."""

import pytest
from calibration import CONTROLS, KINDS, calibrate


@pytest.mark.parametrize("kind", KINDS)
def test_posteriors_are_calibrated(kind):
    count = {"plain": 200, "limits": 200, "long table": 20}.get(kind, 40)
    assert calibrate(KINDS[kind], count).failures() == []


@pytest.mark.parametrize("slip", CONTROLS)
def test_a_wrong_likelihood_fails_the_same_checks(slip):
    assert calibrate(CONTROLS[slip], 200).failures()
