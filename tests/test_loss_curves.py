"""Every built-in model trains as it did when its curve was recorded."""

import pytest

from seqlab.utils.config import get_package_resource

import loss_curves

# Other instruction sets round differently. AVX2 and scalar kernels differ by less than a tenth of this.
RELATIVE_TOLERANCE = 5e-4


@pytest.mark.slow
@pytest.mark.parametrize("case", loss_curves.CASES)
def test_training_follows_the_recorded_curve(case):
    actual = loss_curves.compute_curve(case)
    for name, expected in loss_curves.read_curves()[case].items():
        assert actual[name] == pytest.approx(expected, rel=RELATIVE_TOLERANCE), name


def test_every_built_in_model_has_a_recorded_curve():
    recorded_models = {case.partition("/")[2] for case in loss_curves.read_curves()}
    built_in_models = {path.stem for path in get_package_resource("configs").glob("model/*.yaml")}
    assert built_in_models - recorded_models == set(), "Add a case to tests/loss_curves.py, and run that file."
