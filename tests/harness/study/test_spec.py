"""Reading a study file, and changing it from the command line."""

import re
from pathlib import Path

import pytest

from seqlab import SeqlabError
from seqlab.harness.study.spec import read_spec

from helpers import write_study

NETWORKS = {"gru": ["model=seq2seq", "model.cell=gru"], "attention": ["model=transformer"]}


def read_text(text, *overrides):
    Path("s.yaml").write_text(text)
    return read_spec("s.yaml", overrides)


def read_fields(*overrides, **fields):
    return read_spec(write_study(["data=toy"], **fields), overrides)


def test_scalars_keep_their_spelling():
    spec = read_text("axes:\n  data.tgt_lang: [no, sv]\n  optim.betas: [[0.9, 0.98]]\n  optim.lr: [1e-3]\n")
    assert spec.variants[0].overrides == ["data.tgt_lang=no", "optim.betas=[0.9,0.98]", "optim.lr=1e-3"]


@pytest.mark.parametrize("text", ["[a=1, 'b=[2,3]']", "a=1 b=[2,3]", "{a: 1, b: [2, 3]}"])
def test_overrides_may_be_a_list_a_line_or_a_map(text):
    assert read_text(f"base: {text}").base_overrides == ["a=1", "b=[2,3]"]


def test_a_null_key_has_its_default():
    assert read_text("seeds: null").seeds == [0, 1, 2]


def test_the_command_line_adds_a_slurm_option():
    assert read_text("slurm: {time: 1:30:00}", "slurm.nice=5").slurm == {"time": "1:30:00", "nice": 5}


def test_a_baseline_may_omit_an_axis():
    spec = read_fields(axes={"a": [1, 2], "b": ["x", "y"]}, baseline={"b": "y"})
    assert [variant.baseline_name for variant in spec.variants] == ["a=1, b=y", "a=1, b=y", "a=2, b=y", "a=2, b=y"]


def test_a_named_axis_value_stands_for_several_overrides():
    spec = read_fields(axes={"network": NETWORKS, "data.length": [5, 9]}, baseline={"network": "attention"})
    variant = spec.variants[1]
    assert variant.overrides == ["model=seq2seq", "model.cell=gru", "data.length=9"]
    assert variant.axis_values == {"network": "gru", "data.length": "9"}
    assert variant.baseline_name == "network=attention, data.length=9"


def test_the_command_line_selects_among_named_axis_values():
    (variant,) = read_fields("axes.network=[attention]", axes={"network": NETWORKS}).variants
    assert variant.overrides == ["model=transformer"]


def test_the_command_line_replaces_the_values_of_an_axis():
    spec = read_fields("axes.a=[5,6,7]", axes={"a": [1, 2]})
    assert [variant.name for variant in spec.variants] == ["a=5", "a=6", "a=7"]


def test_the_command_line_replaces_tuning_values():
    assert read_fields("tune.b=[1e-3,1e-2]", tune={"b": [3]}).tuning_grid == {"b": ["1e-3", "1e-2"]}


def test_only_run_settings_become_cli_overrides():
    assert read_fields("axes.a=[5]", "c=1", "seeds=[3]").cli_overrides == ["c=1"]


def test_the_command_line_changes_the_variant_with_the_longest_matching_name():
    spec = read_fields("variants.x.y.model.width=8", variants={"x": ["a=1"], "x.y": ["a=2"]})
    assert [variant.overrides for variant in spec.variants] == [["a=1"], ["a=2", "model.width=8"]]


def test_a_baseline_that_the_map_does_not_list_is_compared_with_itself():
    spec = read_fields(variants={"x": [], "y": ["a=2"]}, baseline={"y": "x"})
    assert [variant.baseline_name for variant in spec.variants] == ["x", "x"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("variants:\n  a: [x=1]\n  a: [x=2]\n", "`a` is defined a second time on line 3"),
        ("base: [[[[[[[a]]]]]]]", "line 1 is nested too deeply"),
        ("base: &a [[x]]\ntable: [*a]", "no alias of a nested list"),
        ("base: &a {x: {y: z}}\ntable: {b: *a}", "no alias of a nested list or map"),
        ("[a, b]", "the file must be a map"),
        ("question: [a]", "`question` must be text. Put it in quotes"),
        ("base: [a: 1]", "`base: 0` must be text"),
        ("outputs: {other: a.txt}", "`outputs: other` must be a map"),
        ("variants: {}", "`variants` must not be empty"),
        ("tune: {a: [1, 1]}", "`tune: a` lists a value twice"),
        ("seeds: [-1]", "`seeds` must be a list of non-negative integers"),
        ("axes: {a: [1]}\nvariants: {b: []}", "`axes` or `variants`, not both"),
        pytest.param("#" * 1_000_001, "at most 1,000,000 bytes", id="too large"),
    ],
)
def test_a_malformed_file_is_rejected(text, message):
    with pytest.raises(SeqlabError, match=re.escape(message)):
        read_text(text)


@pytest.mark.parametrize(
    ("fields", "overrides", "message"),
    [
        ({"axis": {}}, [], "Did you mean axes?"),
        ({"variants": {"a": []}, "baseline": "b"}, [], "the baseline b is not a variant"),
        ({"variants": {"a": []}, "baseline": {"a": "c"}}, [], "the baseline c is not a variant"),
        ({"variants": {"a": [], "b": [], "c": []}, "baseline": {"b": "a"}}, [], "what c is compared with"),
        ({"axes": {"model.norm": ["pre"]}, "baseline": {"model.norm": "post"}}, [], "not on the axes"),
        ({"axes": {"model.norm": "pre"}}, [], "`axes: model.norm` needs a list"),
        ({"axes": {"optim.lr": [1, 2]}, "tune": {"optim.lr": [1]}}, [], "both tuned and set"),
        ({"axes": {"optim.lr": [1, 2]}}, ["optim.lr=3"], "the study varies optim.lr"),
        ({"axes": {key: list(range(100)) for key in "abcde"}}, [], "the limit is 5,000"),
        ({"axes": {"seed": {"a": []}}}, [], "that results.csv does not use"),
        ({"axes": {"size": {"a": ["model.width=8"]}, "model.width": [4]}}, [], "two axes set model.width"),
        ({"tune": {"search.beam": [1, 5]}}, [], "validation during training is greedy"),
        ({"tune_steps": 5}, [], "needs a `tune` grid"),
        ({"seeds": [0, 0]}, [], "a seed twice"),
        ({}, ["seed=3"], "seeds=[0,1,2]"),
        ({}, ["question=Why"], "only in the study file"),
        ({"variants": {"a": []}}, ["optim.lr=2", "variants.a.optim.lr=1"], "would hide variants.a.optim.lr"),
        ({"variants": {"a": []}}, ["variants.b.optim.lr=1"], "variants.NAME.KEY, with one of: a"),
        ({"outputs": {"other": {"nws": "other.de"}}}, [], "`nws`, which is not an evaluation"),
        ({"evaluations": {"test": ["search.beam=1"]}}, [], "other than train, val and test"),
        ({"match": {"seconds": "model.width"}}, [], "set trainer.max_time"),
    ],
)
def test_an_inconsistent_study_is_rejected_before_any_run(command, fields, overrides, message):
    status, _, error = command("study", write_study(["data=toy"], **fields), *overrides)
    assert status == 2
    assert message in " ".join(error.split())
    assert not Path("runs").exists()
