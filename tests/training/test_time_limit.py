"""The learning-rate schedule of a run that has a time limit and no limit on its updates."""

import itertools

import pytest

import seqlab
from seqlab import SeqlabError

from helpers import get_toy_overrides, read_history, write_user_code


@pytest.mark.slow
def test_the_schedule_follows_the_elapsed_time(monkeypatch):
    clock = itertools.count()
    monkeypatch.setattr("seqlab.training.schedule.TimeLimit.time_elapsed", lambda self, stage=None: next(clock) // 2)
    overrides = ["trainer.max_steps=null", "trainer.max_time=00:00:00:25", "trainer.log_every_n_steps=1"]
    run = seqlab.train(get_toy_overrides(*overrides))
    lr_multipliers = [row["train/lr"] / run.config["optim"]["lr"] for row in read_history("run") if "train/lr" in row]
    assert 20 < run.result["steps"] < 30
    assert lr_multipliers[0] < 0.1
    assert max(lr_multipliers) == pytest.approx(1)
    assert lr_multipliers[-1] < 0.2


@pytest.mark.slow
def test_a_user_defined_scheduler_raises():
    code = write_user_code("""
        class Task(Translation):
            def configure_optimizers(self):
                optimizer = torch.optim.SGD(self.parameters(), self.optimization.lr)
                return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.max_steps)]
    """)
    overrides = [code, "task._target_=mine.Task", "trainer.max_steps=null", "trainer.max_time=00:00:00:01"]
    with pytest.raises(SeqlabError, match="cannot follow"):
        seqlab.train(get_toy_overrides(*overrides))
