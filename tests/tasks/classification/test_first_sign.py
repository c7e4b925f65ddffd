"""The synthetic task whose class is the sign of the first number."""

import pytest

import seqlab

from helpers import QUICK, get_model_overrides

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=["transformer", "convs2s"])
def run(request, tmp_path_factory):
    data = ["data=first_sign", "data.length=4", "data.train_examples=2000", "data.scored_examples=200"]
    training = ["model.layers=3", "trainer.max_steps=100", "optim.lr=2e-2"]
    out = tmp_path_factory.mktemp("first_sign") / "run"
    return seqlab.train([*data, *QUICK, *get_model_overrides(request.param), *training, f"out={out}"])


def test_the_sign_is_learnt(run):
    assert run.result["metrics"]["test/accuracy"] > 0.9


def test_another_length_is_scored_as_other_data(run):
    assert run.evaluate(["data.length=9"])["data_digests"]["test"] != run.evaluate()["data_digests"]["test"]


def test_the_class_is_attributed_to_the_first_step(run):
    assert run.inspect().attribution.values.abs().argmax() == 0
