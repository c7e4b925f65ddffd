import pytest

from seqlab.tasks.metrics import Mean


def test_a_mean_weights_every_token_equally():
    mean = Mean()
    mean.update(4.0 * 1, 1)
    mean.update(1.0 * 9, 9)
    assert mean.compute() == pytest.approx(1.3)
