"""Language modelling, text generation, and initialising a classifier from a language model."""

import math
import shutil
from collections import Counter
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st

import seqlab
from seqlab import SeqlabError
from seqlab.data.tokenizer import END, START
from seqlab.layout import Layout

from helpers import (
    build_user_trainer,
    generate_toy_pairs,
    get_labelled_overrides,
    get_text_overrides,
    load_weights,
    remove_trainer_overrides,
    write_labelled,
    write_text,
)

pytestmark = pytest.mark.slow


def train_model(model, directory):
    text_path = write_text(directory / "a.txt", 1500)
    training = ["model.width=32", "optim.lr=2e-2", "trainer.max_steps=150", "data.batch_tokens=400"]
    return seqlab.train(get_text_overrides(*training, f"data.train={text_path}", model=model, out=directory / "run"))


@pytest.fixture(scope="module")
def gpt(tmp_path_factory):
    return train_model("gpt", tmp_path_factory.mktemp("gpt"))


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return train_model("bert", tmp_path_factory.mktemp("bert"))


def encode_test_lines(run):
    return run.task.tokenizer.encode((run.path / "data/test.text.txt").read_text().splitlines())


def count_tokens(lines):
    counts = Counter()
    for line in lines:
        counts.update(line)
    return counts


def compute_log_probs(task, tokens):
    """Return the next-token log-probabilities (T + 1, V) after each prefix of the T `tokens`."""
    states = task(torch.tensor([START, *tokens]), Layout.of(torch.tensor([len(tokens) + 1])))
    return (states @ task.output_weight.T).log_softmax(-1)


# Scores


def test_perplexity_equals_that_of_each_line_scored_alone(gpt):
    lines = encode_test_lines(gpt)
    loss_sum = 0.0
    for line in lines:
        loss_sum += F.nll_loss(compute_log_probs(gpt.task, line[:-1]), torch.tensor(line), reduction="sum").item()
    expected = math.exp(loss_sum / sum(map(len, lines)))
    assert gpt.result["metrics"]["test/perplexity"] == pytest.approx(expected, rel=1e-4)


def test_gpt_beats_a_unigram_model(gpt):
    counts = count_tokens(encode_test_lines(gpt))
    probabilities = torch.tensor(list(counts.values())) / counts.total()
    unigram_entropy = -(probabilities * probabilities.log()).sum()
    assert gpt.result["metrics"]["test/loss"] < 0.8 * unigram_entropy


def test_bert_beats_the_most_frequent_token(bert):
    counts = count_tokens(encode_test_lines(bert))
    del counts[END]
    assert bert.result["metrics"]["test/accuracy"] > 1.3 * max(counts.values()) / counts.total()


def test_evaluating_bert_again_gives_the_same_loss(bert):
    assert bert.evaluate()["metrics"]["test/loss"] == pytest.approx(bert.result["metrics"]["test/loss"])


def test_the_two_objectives_have_different_signatures(gpt, bert):
    assert bert.result["signatures"]["test/loss"] != gpt.result["signatures"]["test/loss"]


@pytest.mark.parametrize("model", ["seq2seq", "convs2s", "bytenet"])
def test_other_decoders_model_one_language_of_a_parallel_corpus(model):
    Path("de.txt").write_text("".join(f"{target}\n\n" for _, target in generate_toy_pairs(100)))
    data = ["data.train=de.txt", "data.preset=toy", "data.lang=de"]
    run = seqlab.train(get_text_overrides(*data, model=model))
    assert run.result["audit"]["train"]["kept"] == 100
    assert " der " in (run.path / "data/test.text.txt").read_text()
    assert run.generate("Der Hund", pieces=3).startswith("Der Hund")


# Generation


def test_generate_is_greedy_by_default(gpt, command):
    tokens = gpt.task.tokenizer.encode(["The old"])[0][:-1]
    while tokens[-1] != END and len(tokens) < 12:
        tokens.append(int(compute_log_probs(gpt.task, tokens)[-1].argmax()))
    status, output, _ = command("generate", gpt.path, "--prompt", "The old", "--pieces", 10)
    assert status == 0
    assert output == gpt.task.tokenizer.decode(tokens) + "\n"


def test_the_seed_determines_the_sample(gpt):
    samples = [gpt.generate("你", temperature=1, seed=seed) for seed in range(5)]
    assert gpt.generate("你", temperature=1, seed=3) == samples[3]
    assert len(set(samples)) > 1


def test_samples_follow_the_models_distribution(gpt):
    probabilities = compute_log_probs(gpt.task, [])[-1].exp()
    top_text = gpt.task.tokenizer.decode([int(probabilities.argmax())])
    samples = [gpt.task.generate(pieces=1, temperature=1.0, seed=seed) for seed in range(200)]
    assert samples.count(top_text) / len(samples) == pytest.approx(probabilities.max().item(), abs=0.1)


def test_a_masked_model_cannot_generate(bert):
    with pytest.raises(SeqlabError, match="fills masks"):
        bert.generate()


def test_a_language_model_cannot_translate(gpt):
    with pytest.raises(SeqlabError, match="not to translate"):
        gpt.translate(["a"])


@pytest.mark.parametrize(("name", "value"), [("pieces", 0), ("temperature", -1.0), ("seed", 2**32)])
def test_an_argument_out_of_range_raises_an_error(gpt, name, value):
    with pytest.raises(SeqlabError, match=f"{name}={value} is out of range"):
        gpt.generate(**{name: value})


@pytest.fixture(scope="module")
def numbered_task(tmp_path_factory):
    """A model of lines whose second word is a number, which a prompt's digits could continue."""
    path = tmp_path_factory.mktemp("items") / "items.txt"
    path.write_text("".join(f"item {number} : the cats sleep\n" for number in range(1000)))
    overrides = get_text_overrides(f"data.train={path}", "data.vocab_size=300", "optim.lr=3e-2")
    task, data = seqlab.build(remove_trainer_overrides(overrides))
    build_user_trainer(max_steps=60, limit_val_batches=0).fit(task, datamodule=data)
    return task


def test_a_final_space_ends_the_prompts_last_word(numbered_task):
    assert numbered_task.generate("item 1 ") == "item 1 : the cats sleep"
    for seed in range(10):
        assert numbered_task.generate("item 1 ", pieces=2, temperature=2.0, seed=seed).startswith("item 1 ")


@given(st.text("it 1\t你▁", max_size=6))
@example("你")
def test_any_prompt_is_kept_verbatim(numbered_task, prompt):
    assert numbered_task.generate(prompt, pieces=2).startswith(prompt)


def test_only_a_model_of_documents_accepts_line_feeds(numbered_task, monkeypatch):
    with pytest.raises(SeqlabError, match="trained on single lines"):
        numbered_task.generate("item 1\n")
    monkeypatch.setitem(numbered_task.metadata, "is_multiline", True)
    assert numbered_task.generate("item 1\n  ", pieces=1).startswith("item 1\n  ")


# Initialising a classifier


@pytest.fixture
def classifier_overrides(bert):
    """A classifier that starts from a copy of `bert`, with a learning rate that leaves the weights unchanged."""
    shutil.copytree(bert.path, "bert")
    write_labelled()
    return get_labelled_overrides("init=bert", "model.width=32", "optim.lr=1e-12", "optim.weight_decay=0", model="bert")


def test_a_classifier_starts_from_a_masked_encoder_and_its_tokenizer(bert, classifier_overrides, capfd):
    run = seqlab.train(classifier_overrides)
    expected_weights = load_weights("bert", "best")
    assert "taken encoder, embeddings; fresh classifier; unused none" in capfd.readouterr().err
    assert run.result["init"]["taken"] == list(expected_weights)
    actual_weights = load_weights("run")
    for name, expected in expected_weights.items():
        torch.testing.assert_close(actual_weights[name], expected)
    assert run.task.metadata["tokenizer"] == bert.task.tokenizer.model


def test_pretrained_weights_of_another_width_raise_before_a_run_directory_exists(classifier_overrides):
    with pytest.raises(SeqlabError, match=r"No layer .* width: 32 -> 16"):
        seqlab.train([*classifier_overrides, "model.width=16"])
    assert not Path("run").exists()


def test_a_classifier_is_stale_once_its_pretrained_weights_change(gpt, classifier_overrides):
    seqlab.train(classifier_overrides)
    shutil.copy(gpt.path / "checkpoints/best.ckpt", "bert/checkpoints/best.ckpt")
    with pytest.raises(SeqlabError, match=r"other data \(init\)"):
        seqlab.train(classifier_overrides)


def test_a_classifier_evaluates_without_its_pretrained_run(classifier_overrides):
    expected = seqlab.train(classifier_overrides).result["metrics"]["test/f1"]
    shutil.rmtree("bert")
    assert seqlab.load("run").evaluate()["metrics"]["test/f1"] == expected


# Inspection


def test_inspecting_bert_predicts_the_mask(bert):
    subject = bert.inspect("The [mask] sees my cat.", attribution=False).subject
    assert subject.inputs[1] == "[mask]"
    assert len(subject.outputs) == 1


def test_inspecting_gpt_shows_causal_attention_and_attribution(gpt):
    inspection = gpt.inspect("The dog sleeps.")
    assert not inspection.self_attention["decoder.layers.0.self_attention"].triu(1).any()
    assert not inspection.attribution.values.triu(1).any()
    assert inspection.attribution.error < 0.05
