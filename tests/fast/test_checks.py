"""An edit to reference code that a fast path replaces is an error, because training would ignore it."""

import pytest
import torch
import torch.nn.functional as F

import seqlab
from seqlab import SeqlabError
from seqlab.fast.feed_forward import fuse_relu_and_dropout
from seqlab.layers.kernels import FullAttention
from seqlab.layers.sparse_attention import WindowAttention
from seqlab.models.transformer import FeedForward
from seqlab.tasks.tokens import TokenTask

from helpers import build_user_trainer, get_toy_overrides, remove_trainer_overrides

ORIGINAL_SOFTMAX = FullAttention.softmax


def build_toy_task(*overrides):
    return seqlab.build(remove_trainer_overrides(get_toy_overrides(*overrides)))


def compute_tempered_softmax(self, q, k, mask):
    return ORIGINAL_SOFTMAX(self, q * 0.9, k, mask)


def see_wider_window(self, query, key):
    return (query - key).abs() <= 2 * self.size


def compute_focal_losses(self, logits, targets):
    losses = F.cross_entropy(logits, targets, reduction="none", label_smoothing=self.label_smoothing)
    return (1 - logits.softmax(dim=-1).gather(1, targets[:, None])[:, 0]) ** 2 * losses


@fuse_relu_and_dropout
def apply_squared_activation(self, x):
    return self.contract(self.dropout(self.activation(self.expand(x)) ** 2))


@pytest.mark.parametrize(
    ("cls", "method_name", "edited_method", "overrides", "message"),
    [
        (FullAttention, "softmax", compute_tempered_softmax, [], "FullAttention.weights"),
        (FullAttention, "softmax", compute_tempered_softmax, ["model.positions=t5"], "FullAttention.weights"),
        (WindowAttention, "sees", see_wider_window, ["model.attention=window"], "WindowAttention.weights"),
        (TokenTask, "token_losses", compute_focal_losses, [], "TokenTask.token_losses"),
        (FeedForward, "forward", apply_squared_activation, ["model.ff_dropout=0.1"], "FeedForward.forward"),
    ],
)
def test_fit_rejects_an_edit_that_a_fast_path_would_ignore(
    monkeypatch, cls, method_name, edited_method, overrides, message
):
    monkeypatch.setattr(cls, method_name, edited_method)
    task, data = build_toy_task(*overrides)
    with pytest.raises(SeqlabError, match=f"{message}.* was edited"):
        build_user_trainer(max_steps=1).fit(task, datamodule=data)


@pytest.mark.parametrize("attention", ["full", "window", "block", "linear"])
def test_the_check_of_unedited_code_leaves_the_rng_state_unchanged(attention):
    task, _ = build_toy_task(f"model.attention={attention}", "model.ff_dropout=0.1")
    rng_state = torch.get_rng_state()
    task.check_fast_paths()
    assert torch.equal(torch.get_rng_state(), rng_state)
