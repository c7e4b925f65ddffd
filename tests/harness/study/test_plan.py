"""Planning a study, which trains nothing."""

import copy
from dataclasses import asdict
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import seqlab
from seqlab import SeqlabError
from seqlab.harness.run.results import count_parameters
from seqlab.harness.study.plan import StudyPlan, check_plan
from seqlab.harness.study.record_builder import find_differing_settings
from seqlab.harness.study.spec import read_spec
from seqlab.harness.study.variants import find_nearest_value
from seqlab.utils.config import get_package_resource

from helpers import PROBE, get_toy_overrides, load_experiment, write_study, write_user_code
from study_records import STUDY_DIRECTORY, write_result

MODEL_THAT_READS_TENSOR_VALUES = """
    @dataclass(frozen=True, kw_only=True)
    class Model(Transformer):
        def encoder(self):
            encoder = super().encoder()
            encoder.drop_rates = [rate.item() for rate in torch.linspace(0, 0.1, self.layers)]
            return encoder
"""
UNSAFE_NAMES = ["=1+1", "<b>x</b>", "50%_a&b", "../x", "../X", r"[a] | $\frac$ ^~#{ é α 中"]


def create_plan(base=None, **fields):
    return StudyPlan(read_spec(write_study(base, **fields), []), STUDY_DIRECTORY)


def count_model_parameters(overrides):
    return count_parameters(load_experiment(overrides).build_task())


def list_builtin_studies():
    parameters = []
    for path in sorted(get_package_resource("experiments").glob("*/study.yaml")):
        marks = []
        if "multi30k" in path.read_text() or "etth" in path.read_text():
            marks.append(pytest.mark.real_data)
        parameters.append(pytest.param(path.parent.name, marks=marks))
    return parameters


@pytest.mark.slow
@pytest.mark.parametrize("name", list_builtin_studies())
def test_builtin_study_can_be_planned(name):
    plan = StudyPlan(read_spec(name, []), Path("out"))
    check_plan(plan)
    assert len(plan.variants) > 1


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"axes": {"model.nrom": ["pre"]}}, "Did you mean model.norm?"),
        ({"axes": {"model.cell": ["gru", "lstm"]}}, "model=transformer has no setting model.cell"),
        ({"axes": {"model.max_positions": [64, 128]}}, "resolve to the same settings"),
        ({"axes": {"optim.lr": ["1e-3", 0.001]}}, "resolve to the same settings"),
        ({"variants": {"a": [], "b": ["model.norm=pre"]}}, "resolve to the same settings"),
        ({"variants": {"a": [], "b": ["model.heads=3"]}}, "In the variant `b`: model.heads=3 does not divide"),
        ({"tune": {"data.scored_pairs": [5, 9]}}, "change the validation data"),
        ({"tune": {"optim.lr": [1e-3, 2e-3]}, "metric": "test/ter"}, "would choose candidates by val/ter"),
        ({"metric": "test/blue"}, "Did you mean test/bleu?"),
        ({"table": ["test/tre"]}, "no metric test/tre"),
        ({"names": {"bsae": "Proposed"}}, "bsae, which is not a variant or a column"),
        ({"evaluations": {"wide": ["model.width=8"]}}, "In the evaluation `wide`: model.width"),
        ({"outputs": {"other": {"test": "other.de"}}}, "other.de has 30 lines, and its test set has 12"),
    ],
)
def test_an_invalid_study_is_rejected_before_any_run(command, fields, message):
    Path("other.de").write_text("Ein Hund.\n" * 30)
    status, _, error = command("study", write_study(**fields))
    assert status == 2
    assert message in " ".join(error.split())
    assert not Path("runs").exists()


def test_tuning_uses_the_validation_counterpart_of_the_metric():
    plan = create_plan(metric="test/chrf", tune={"optim.lr": [1e-3, 2e-3]})
    assert plan.metrics.validation_metric == "val/chrf"


def test_without_tuning_the_metric_need_not_be_computed_in_validation(command):
    status, _, error = command("study", write_study(metric="test/ter"), "--dry-run")
    assert status == 0, error
    assert not Path("runs").exists()


@pytest.mark.slow
def test_each_variant_selects_its_best_candidate():
    plan = create_plan(axes={"model.norm": ["pre", "post"]}, tune={"optim.lr": [0.1, 0.2]}, metric="test/loss")
    assert plan.list_seed_jobs() == []
    for job, loss in zip(plan.list_tuning_jobs(), [1.0, 2.0, 4.0, 3.0], strict=True):
        write_result(job.paths.name, {"val/loss": loss})
    assert [job.config["optim"]["lr"] for job in plan.list_seed_jobs()] == [0.1, 0.2]


def test_each_job_logs_its_axis_values_to_wandb():
    jobs = create_plan(axes={"optim.lr": [0.01, 0.02]}).list_seed_jobs()
    assert [job.config["wandb"]["fields"]["axes"] for job in jobs] == [{"optim_lr": 0.01}, {"optim_lr": 0.02}]


@pytest.mark.slow
def test_unsafe_variant_names_get_distinct_directories_inside_the_study():
    variants = {name: [f"optim.lr={index + 1}"] for index, name in enumerate(UNSAFE_NAMES)}
    paths = [job.paths.directory.path.resolve() for job in create_plan(variants=variants).list_seed_jobs()]
    assert {path.parent for path in paths} == {STUDY_DIRECTORY.resolve() / "runs"}
    assert len({path.name.lower() for path in paths}) == len(UNSAFE_NAMES)


def test_differences_include_a_replaced_class_and_its_settings():
    _, differences = find_differing_settings(create_plan(variants={"a": [], "b": [*PROBE, "task.label_smoothing=0.2"]}))
    assert differences["task._target_"] == "probes.Probe"
    assert differences["task.label_smoothing"] == 0.2


def test_differences_include_a_setting_that_only_one_variant_has():
    plan = create_plan(variants={"a": [], "b": ["+search._target_=seqlab.search.BeamSearch"]})
    assert find_differing_settings(plan) == [{}, {"search._target_": "seqlab.search.BeamSearch"}]


@given(st.integers(1, 40), st.integers(1, 8), st.integers(0, 50), st.integers(1, 10**5))
def test_the_matched_value_is_the_nearest_valid_one(head_width, head_count, slope, target_count):
    def count_parameters_at(width):
        if width % head_count:
            raise SeqlabError("head_count must divide width.")
        return width * width + slope * width

    def compute_distance(width):
        return abs(count_parameters_at(width) - target_count)

    matched_width = find_nearest_value(count_parameters_at, head_width * head_count, target_count)
    assert compute_distance(matched_width) == min(map(compute_distance, range(head_count, 400, head_count)))


@pytest.mark.slow
def test_match_gives_each_variant_the_parameter_count_of_its_baseline():
    variants = {"a": [], "gated": ["model.activation=swiglu"], "grouped": ["model.kv_heads=1"]}
    plan = create_plan(variants=variants, match={"parameters": "model.ff_width"})
    baseline_width, gated_width, grouped_width = (job.config["model"]["ff_width"] for job in plan.list_seed_jobs())
    assert gated_width < baseline_width == 32 < grouped_width

    target_count = count_model_parameters(get_toy_overrides())
    distances = {}
    for width in (gated_width - 1, gated_width, gated_width + 1):
        overrides = get_toy_overrides(*variants["gated"], f"model.ff_width={width}")
        distances[width] = abs(count_model_parameters(overrides) - target_count)
    assert distances[gated_width] == min(distances.values())


@pytest.mark.slow
def test_planning_does_not_change_the_spec():
    path = write_study(axes={"model.layers": [1, 2]}, match={"parameters": "model.ff_width"})
    spec = read_spec(path, [])
    original = copy.deepcopy(spec)
    StudyPlan(spec, Path("out"))
    assert asdict(spec) == asdict(original)


@pytest.mark.slow
def test_a_constructor_that_reads_tensor_values_can_be_planned_and_matched(command):
    base = get_toy_overrides(write_user_code(MODEL_THAT_READS_TENSOR_VALUES), "model._target_=mine.Model")
    path = write_study(base, variants={"one": {}, "two": {"model.layers": 2}}, match={"parameters": "model.ff_width"})
    status, output, error = command("study", path, "--dry-run")
    assert status == 0, error
    assert f"{count_model_parameters(base):,}" in output
    assert "model.ff_width=" in output


@pytest.mark.slow
def test_a_constructor_that_reads_tensor_values_can_start_from_pretrained_weights():
    code = write_user_code(MODEL_THAT_READS_TENSOR_VALUES)
    base = get_toy_overrides(code, "model._target_=mine.Model", "trainer.max_steps=1")
    seqlab.train(base)
    assert seqlab.train([*base, "init=run", "out=child"]).result["init"]["fresh"] == []
