"""A method that the user overrides is the one that runs, and a setting either takes effect or raises an error."""

import sys
from pathlib import Path

import pytest
import torch

import seqlab
from seqlab import SeqlabError
from seqlab.harness.config.compose import compose
from seqlab.harness.run.experiment import Experiment

from helpers import (
    QUICK,
    generate_toy_pairs,
    get_model_overrides,
    get_parallel_overrides,
    get_toy_overrides,
    list_run_directories,
    load_experiment,
    read_history,
    skip_if_deleted,
    write_study,
    write_tsv,
    write_user_code,
)

CUSTOM_TASK = """
    class Task(Translation):
        def loss(self, batch):
            self.log("constant", 7.0, batch_size=1)
            loss = super().loss(batch)
            return type(loss)(loss.objective, 0 * loss.reported)

        def configure_optimizers(self):
            others = [*self.decoder.parameters(), *self.embeddings.parameters()]
            return torch.optim.SGD([{"params": self.encoder.parameters(), "lr": 0.5}, {"params": others, "lr": 0.01}])

        def on_train_batch_end(self, *_):
            self.log("second_rate", self.optimizers().param_groups[1]["lr"])

    class Silent(BeamSearch):
        def __call__(self, *arguments):
            return [hypothesis._replace(tokens=[]) for hypothesis in super().__call__(*arguments)]
"""
CUSTOM_OPTIMIZERS = """
    class Task(Translation):
        def configure_optimizers(self):
            groups = [{"params": self.encoder.parameters()}, {"params": self.decoder.parameters(), "lr": 0.1}]
            return torch.optim.SGD(groups, lr=self.optimization.lr)

    class Scheduled(Task):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}
"""


def read_learning_rates(run_directory):
    (optimizer_state,) = torch.load(run_directory / "checkpoints/last.ckpt")["optimizer_states"]
    return [group["lr"] for group in optimizer_state["param_groups"]]


@pytest.fixture(scope="module")
def custom_run(tmp_path_factory):
    """A finished run of CUSTOM_TASK. Tests must not modify it."""
    directory = tmp_path_factory.mktemp("custom")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        patch.setattr(sys, "path", list(sys.path))
        code = write_user_code(CUSTOM_TASK, directory / "code")
        overrides = [code, "task._target_=mine.Task", "+search._target_=mine.Silent", "optim.warmup=6"]
        return seqlab.train(get_toy_overrides(*overrides, out=directory / "run"))


def test_an_overridden_loss_is_the_reported_loss(custom_run):
    assert custom_run.result["metrics"]["test/loss"] == 0


def test_a_logged_value_is_a_test_metric(custom_run):
    assert custom_run.result["metrics"]["test/constant"] == 7
    assert custom_run.evaluate()["metrics"]["test/constant"] == 7


def test_an_overridden_search_generates_all_outputs(custom_run):
    assert (custom_run.path / "predictions/test.txt").read_text().strip() == ""
    assert custom_run.translate(["A dog."], beam=3) == [""]


def test_an_overridden_optimizer_keeps_its_learning_rates(custom_run):
    assert read_learning_rates(custom_run.path) == pytest.approx([0.5, 0.01])


@pytest.mark.parametrize(
    ("source", "class_name", "override"),
    [(CUSTOM_TASK, "Task", "optim.lr=0.1"), (CUSTOM_OPTIMIZERS, "Scheduled", "optim.warmup=3")],
    ids=["lr", "warmup"],
)
def test_a_setting_that_an_overridden_optimizer_ignores_is_rejected(source, class_name, override):
    with pytest.raises(SeqlabError, match=f"{override} would have no effect"):
        seqlab.train(get_toy_overrides(write_user_code(source), f"task._target_=mine.{class_name}", override))


@pytest.mark.slow
def test_the_schedule_scales_the_rate_of_each_group_also_after_an_extension():
    code = write_user_code(CUSTOM_OPTIMIZERS)
    run = seqlab.train(get_toy_overrides(code, "task._target_=mine.Task", "optim.warmup=100", "optim.lr=1"))
    extended_run = run.extend(8, ["wandb.mode=disabled"])
    for directory, expected_rate in [(run.path, 0.06), (extended_run.path, 0.08)]:
        assert read_learning_rates(directory) == pytest.approx([expected_rate, expected_rate / 10])
        assert read_history(directory)[-1]["train/lr"] == pytest.approx(expected_rate)


@pytest.mark.slow
def test_a_user_scheduler_continues_in_an_extension():
    code = write_user_code(CUSTOM_OPTIMIZERS)
    run = seqlab.train(get_toy_overrides(code, "task._target_=mine.Scheduled", "optim.lr=1"))
    extended_run = run.extend(8, ["wandb.mode=disabled"])
    assert [row["train/lr"] for row in read_history(extended_run.path)] == [0.5**5, 0.5**7]


def test_the_token_cache_distinguishes_the_settings_of_a_user_reader():
    code = write_user_code("""
        @dataclass(kw_only=True, eq=False)
        class Cased(Parallel):
            uppercase: bool

            def read(self, split):
                for source, target in super().read(split):
                    yield source, target.upper() if self.uppercase else target
    """)
    write_tsv("a.tsv", generate_toy_pairs(60))
    overrides = get_parallel_overrides(code, "data.train=a.tsv", "data._target_=mine.Cased")
    for uppercase in (False, True):
        data = load_experiment([*overrides, f"+data.uppercase={uppercase}"]).data
        _, target_side = data.corpus.sides
        assert data.loaded_tokenizer.decode(target_side[0]).isupper() == uppercase


MODELS = """
    class OneKernel(Transformer):
        def kernel(self):
            return FullAttention(self.scale, 0.0)

    class Greedy(Translation):
        def __init__(self, model, tokenizer, label_smoothing, token_dropout, tie_embeddings):
            super().__init__(model, BeamSearch(1, 0, 1, 1, 9), tokenizer, label_smoothing, token_dropout, tie_embeddings)

    class Sharp(FullAttention):
        def weights(self, q, *others):
            return super().weights(2 * q, *others)

        def forward(self, *arguments, **keywords):
            return super().forward(*arguments, **keywords)

    class BypassesWeights(Transformer):
        def kernel(self):
            return Sharp(self.scale, 0.0)

    class KeepsSettings(Transformer):
        def encoder(self):
            encoder = super().encoder()
            encoder.settings = self
            return encoder

    @dataclass(frozen=True, kw_only=True)
    class Net(Forecaster):
        def network(self, shape):
            return nn.Conv1d(shape.lookback, shape.horizon, 1)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (get_toy_overrides("model.window=8"), "model.window=8 would have no effect"),
        (
            get_toy_overrides("model._target_=mine.OneKernel", "model.attention=linear"),
            "model.attention=linear would have no",
        ),
        (get_toy_overrides("model._target_=mine.BypassesWeights"), "Sharp.forward differs from `weights"),
        (get_toy_overrides("optim.warmup=2", "optim.warmup_share=0.5"), "optim.warmup_share=0.5 would have no effect"),
        (
            get_toy_overrides("optim.schedule=constant", "optim.decay_share=0.5"),
            "optim.decay_share=0.5 would have no effect",
        ),
        (get_toy_overrides("data.default_steps=9"), "data.default_steps=9 would have no effect"),
        (get_toy_overrides("data.columns=[2,1]"), "data.columns=[2, 1] would have no effect"),
        (["recipe=sine", "trainer.max_steps=1000000"], "trainer.max_epochs ends the run sooner"),
        (["data=sine", "model=net", "model.dropout=0.5"], "no setting model.dropout"),
        (["data=sine", "model=net", "trainer.compile=true"], "trainer.compile=True would have no effect"),
        (["data=sine", "model=net", "data.calendar=[hour]"], "calendar"),
        (["data=sine", "model=linear", "+model.typo=1"], "no setting model.typo"),
        (get_toy_overrides("task._target_=mine.Greedy"), "search.beam=2 would have no effect"),
        (["+trainer._target_=mine.Trainer"], "no setting trainer._target_"),
        (["hydra.run.dir=x"], "hydra.run.dir has no effect"),
        (["model=seq2seq"], "would be shadowed by the built-in"),
        (["optim.warmup=${trainer.max_steps}"], "refers to trainer.max_steps, which has no value yet"),
    ],
    ids=lambda value: value[-1] if isinstance(value, list) else "",
)
def test_a_setting_with_no_effect_is_rejected(command, overrides, message):
    skip_if_deleted("forecasting" if "sine" in overrides[0] else "translation")
    status, _, error = command("train", write_user_code(MODELS, net={"_target_": "mine.Net"}, seq2seq={}), *overrides)
    assert status == 2
    assert message in error
    assert not Path("run").exists()


def plan_study(command, overrides, fields):
    """Return the standard error of a dry run of the study with the base `overrides` and the top-level `fields`."""
    study_path = write_study(get_toy_overrides(write_user_code(MODELS), *overrides), **fields)
    _, _, error = command("study", study_path, "--dry-run")
    return error


@pytest.mark.parametrize(
    ("overrides", "fields", "message"),
    [
        (["model.window=8"], {}, "every variant: model.window=8"),
        ([], {"variants": {"a": [], "b": ["model.window=8", "optim.lr=1"]}}, "variant `b`: model.window=8"),
        (["model._target_=mine.OneKernel"], {"axes": {"model.attention": ["full", "linear"]}}, "same settings"),
    ],
)
def test_a_study_rejects_a_setting_that_no_variant_uses(command, overrides, fields, message):
    assert message in plan_study(command, overrides, fields)


@pytest.mark.parametrize(
    ("overrides", "fields"),
    [
        (["model.window=8"], {"axes": {"model.attention": ["full", "window"]}}),
        (["model._target_=mine.KeepsSettings", "model.window=64"], {}),
    ],
)
def test_a_study_accepts_a_setting_that_a_variant_may_use(command, overrides, fields):
    assert plan_study(command, overrides, fields) == ""


@pytest.mark.slow
def test_a_reference_to_the_seed_is_resolved_for_each_run_of_a_study(command):
    skip_if_deleted("forecasting")
    base = ["data=sine", "data.split=[200,40,40]", "data.seed=${seed}", *QUICK, *get_model_overrides("seq2seq")]
    status, _, _ = command("study", write_study(base, seeds=[1, 2]), "--jobs", 2)
    assert status == 0
    configs = [seqlab.load(directory).config for directory in list_run_directories()]
    assert sorted((config["seed"], config["data"]["seed"]) for config in configs) == [(1, 1)] * 4 + [(2, 2)] * 4
    report = Path("runs/s/report.md").read_text()
    assert report.count("2 of 2 |") == 4
    assert "not comparable" not in report
    _, output, _ = command("study", "s.yaml", "--dry-run")
    assert "8 done, 0 to do" in output


@pytest.mark.slow
def test_two_code_directories_in_one_process_do_not_share_modules():
    source = """
        import imported_early

        class Task(Translation):
            def finish_scoring(self):
                import imported_late
                scores = super().finish_scoring()
                scores.notes.append(imported_early.DIRECTORY + imported_late.DIRECTORY)
                return scores
    """
    runs = {}
    for directory in ("a", "b"):
        code = write_user_code(source, directory)
        for module_name in ("imported_early", "imported_late"):
            Path(directory, f"{module_name}.py").write_text(f"DIRECTORY = {directory!r}")
        runs[directory] = seqlab.train(get_toy_overrides(code, "task._target_=mine.Task", out=f"run_{directory}"))
    for directory, run in runs.items():
        assert f"test: {directory}{directory}" in run.result["notes"]
        assert f"test: {directory}{directory}" in run.evaluate()["notes"]


def test_a_user_module_with_the_name_of_a_loaded_module_is_rejected():
    code = write_user_code("import helpers")
    Path("code/helpers.py").touch()  # The tests have a module of that name.
    with pytest.raises(SeqlabError, match="already has another module named helpers"):
        seqlab.train(get_toy_overrides(code, "task._target_=mine.Task"))


def test_a_module_edited_after_its_import_is_rejected():
    overrides = get_toy_overrides(write_user_code(MODELS), "model._target_=mine.OneKernel")
    Experiment(compose(overrides))
    write_user_code(MODELS.replace("0.0", "0.5"))
    with pytest.raises(SeqlabError, match="edited after this program loaded it"):
        seqlab.train(overrides)
