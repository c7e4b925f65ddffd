from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import seqlab
from seqlab import SeqlabError

from helpers import (
    PROBE,
    generate_waves,
    get_csv_overrides,
    get_eval_batches,
    get_toy_overrides,
    have_same_weights,
    load_experiment,
    read_history,
    read_run_json,
    start_command,
    wait_for_exit_status,
    write_series,
)

pytestmark = pytest.mark.gpu
MODELS = ["seq2seq", "bahdanau", "transformer", "convs2s", "bytenet"]
GPU = ["trainer.accelerator=cuda", "trainer.precision=auto"]
EAGER = [*GPU, "trainer.cuda_graphs=false"]  # fast/test_graphs_on_gpu.py has these tests with graphs.
LEARNING = ["data.words=[3,3]", "data.train_pairs=1500", "data.vocab_size=1200", "data.batch_tokens=300"]
LEARNING += ["model.width=48", "optim.lr=1e-2", "trainer.max_steps=200"]


@pytest.mark.parametrize("model", MODELS)
def test_loss_gradients_and_search_equal_the_cpus(model):
    experiment = load_experiment(get_toy_overrides("model.dropout=0.0", "model.layers=2", model=model))
    results_by_device = {}
    for device in map(torch.device, ["cpu", "cuda"]):
        task = experiment.build_task().double().to(device)
        batch = get_eval_batches(experiment.data, "val")[0].to(device)
        loss = task.loss(batch).objective
        gradients = torch.autograd.grad(loss, list(task.parameters()))
        outputs = task.eval().find(task.encode(batch.source, batch.source_layout), task.search)
        results_by_device[device.type] = loss, gradients, [token for output in outputs for token in output.tokens]
    assert_close(results_by_device["cuda"], results_by_device["cpu"], check_device=False)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    ("precision", "optim"), [("auto", "muon"), ("16-mixed", "muon"), ("16-mixed", "adamw"), ("32-true", "adamw")]
)
def test_it_learns_in_every_precision(model, precision, optim):
    run = seqlab.train(
        get_toy_overrides(*EAGER, *LEARNING, f"trainer.precision={precision}", f"optim={optim}", model=model)
    )
    assert run.result["metrics"]["test/bleu"] > 60
    assert run.translate(Path("run/data/test.source.txt").read_text().splitlines()) == (
        Path("run/predictions/test.txt").read_text().splitlines()
    )


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_deterministic_mode_resumes_to_identical_weights(model, precision):
    overrides = [*PROBE, *EAGER, f"trainer.precision={precision}", "trainer.deterministic=true", "trainer.max_steps=30"]
    overrides += ["trainer.average_decay=0.9", "trainer.accumulate_grad_batches=2", "trainer.val_check_interval=8"]
    for out, script, status in [("a", "", 0), ("b", "11 SIGTERM", 143), ("b", "20 SIGKILL", -9), ("b", "", 0)]:
        process = start_command("train", *get_toy_overrides(*overrides, out=out, model=model), PROBE_SIGNAL=script)
        assert wait_for_exit_status(process) == status
    assert have_same_weights("a", "b")
    assert read_history("a") == read_history("b")


@pytest.mark.parametrize(("first_device", "second_device"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_a_run_moves_between_gpu_and_cpu(first_device, second_device):
    overrides = get_toy_overrides(*PROBE, *GPU, "trainer.average_decay=0.9")
    stopped = start_command("train", *overrides, f"trainer.accelerator={first_device}", PROBE_SIGNAL="3 SIGTERM")
    assert wait_for_exit_status(stopped) == 143
    assert seqlab.train([*overrides, f"trainer.accelerator={second_device}"]).result["steps"] == 6
    assert (
        f"trainer.accelerator: {first_device} -> {second_device}"
        in read_run_json("run", "provenance.json")["restarts"][0]["changed"]
    )


@pytest.mark.parametrize("model", ["bahdanau", "transformer"])
def test_compiled_and_checkpointed_blocks_learn(model):
    overrides = get_toy_overrides(
        *GPU, *LEARNING, "trainer.compile=true", "trainer.activation_checkpointing=true", model=model
    )
    assert seqlab.train(overrides).result["metrics"]["test/bleu"] > 60


def test_ddp_over_nccl_on_every_gpu():
    run = seqlab.train(get_toy_overrides(*GPU, *LEARNING, "trainer.strategy=ddp", "trainer.devices=auto"))
    assert run.result["metrics"]["test/bleu"] > 60


def test_running_out_of_gpu_memory_names_the_setting(monkeypatch):
    monkeypatch.setenv("PROBE_MEMORY", "2 now")
    with pytest.raises(SeqlabError, match=r"Lower data\.batch_tokens"):
        seqlab.train(get_toy_overrides(*PROBE, *GPU))


@pytest.mark.parametrize("model", [*MODELS, "patchtst", "linear"])
def test_forecasting(model):
    frame = write_series(**generate_waves())
    patches = ["model.patch=4", "model.stride=2", "model.dropout=0.1"] * (model == "patchtst")
    run = seqlab.train(get_csv_overrides(*GPU, *patches, "trainer.max_steps=100", "optim.lr=2e-2", model=model))
    assert run.result["metrics"]["test/mse"] < 0.3
    assert run.forecast(frame).shape == (3, 2)
