"""Capturing attention weights, and the page that `seqlab inspect` writes."""

import io
import sys
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from seqlab import SeqlabError
from seqlab.harness.cli import main
from seqlab.inspection.capture import capturing
from seqlab.layout import Layout
from seqlab.models.transformer import SelfAttention

from helpers import build_model_config


@pytest.fixture
def attention():
    return SelfAttention(build_model_config("model.width=8", "model.heads=2"), causal=False)


def test_captured_weights_equal_torch_multihead_attention(attention):
    x = torch.randn(5, 8)
    reference = nn.MultiheadAttention(8, 2, bias=False)
    reference.in_proj_weight = attention.query_key_value.weight
    _, expected = reference(x, x, x, average_attn_weights=False)
    with capturing(nn.ModuleDict({"layer": attention})) as captured:
        attention(x, Layout.of(torch.tensor([5])))
    assert_close(captured.self_attention["layer"], expected)


def test_capturing_removes_its_hooks_on_exit(attention):
    with capturing(attention):
        assert attention.kernel._forward_hooks
    assert not attention.kernel._forward_hooks


@dataclass
class InspectResult:
    exit_code: int
    stdout: str
    stderr: str
    output_directory: Path

    def read_page(self):
        return (self.output_directory / "inspect.html").read_text()

    def list_figure_names(self):
        return {path.stem for path in self.output_directory.glob("*.png")}


@pytest.fixture(scope="module")
def inspect_result(trained, tmp_path_factory):
    """Run `seqlab inspect` without system fonts, on a text with HTML, invalid TeX and a Chinese character."""
    output_directory = tmp_path_factory.mktemp("inspect") / "page"
    arguments = ["seqlab", "inspect", str(trained.path), "--text", "<b>$a^$ 猫", "--out", str(output_directory)]
    with (
        pytest.MonkeyPatch.context() as monkeypatch,
        redirect_stdout(io.StringIO()) as stdout,
        redirect_stderr(io.StringIO()) as stderr,
        pytest.raises(SystemExit) as exit_info,
    ):
        monkeypatch.setattr("matplotlib.font_manager.findSystemFonts", list)
        monkeypatch.setattr(sys, "argv", arguments)
        main()
    return InspectResult(exit_info.value.code, stdout.getvalue(), stderr.getvalue(), output_directory)


@pytest.mark.slow
def test_inspect_prints_the_page_path(inspect_result):
    assert inspect_result.exit_code == 0
    assert inspect_result.stdout == f"{inspect_result.output_directory / 'inspect.html'}\n"


@pytest.mark.slow
def test_inspect_recommends_a_font_for_missing_characters(inspect_result):
    assert "Noto Sans CJK" in inspect_result.stderr


@pytest.mark.slow
def test_inspect_writes_each_figure_of_a_transformer(inspect_result):
    expected = {"alignment", "attribution", "encoder.self_attention", "decoder.cross_attention", "decoder.positions"}
    assert expected <= inspect_result.list_figure_names()


@pytest.mark.slow
def test_page_embeds_every_figure(inspect_result):
    assert inspect_result.read_page().count("data:image/png") == len(inspect_result.list_figure_names())


@pytest.mark.slow
def test_page_escapes_the_input_text(inspect_result):
    assert "&lt;b&gt;$a^$ 猫" in inspect_result.read_page()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message_pattern"),
    [
        pytest.param({"given": "a " * 200}, "inspection supports at most 128", id="long_text"),
        pytest.param({"given": " "}, "The text to inspect is blank", id="blank_text"),
        pytest.param({"given": Path("dog.png")}, "this run was trained on text", id="image_for_text_model"),
        pytest.param({"item": 99}, "--item 99 is out of range.* from 0 to 11", id="index_out_of_range"),
    ],
)
def test_invalid_input_raises(trained, arguments, message_pattern):
    with pytest.raises(SeqlabError, match=message_pattern):
        trained.inspect(**arguments)
