"""Each example passes `seqlab check`, learns from its synthetic data, and processes a user's files."""

from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.io import wavfile

import seqlab
from seqlab import SeqlabError
from seqlab.harness.study import spec
from seqlab.harness.study.plan import StudyPlan, check_plan

from helpers import EXAMPLES, QUICK, read_run_json, use_example

pytestmark = pytest.mark.slow

SYNTHETIC_DATA = {
    "swin": ["data=shapes"],
    "point_transformer": ["data=shape_points"],
    "restormer": ["data=bsd", "data.folder=null"],
    "cross_modal": ["data=road_scene", "data.folder=null"],
    "speech": ["data=digits", "data.folder=null", "data.most_digits=1", "data.train_strings=100"],
}
CLASSIFIER_TRAINING = ["model.width=16", "optim.lr=0.02", "trainer.max_steps=100"]
RESTORER_TRAINING = ["optim.lr=0.02", "trainer.max_steps=60"]
TRAINING_OVERRIDES = {
    "swin": [*CLASSIFIER_TRAINING, "model.depths=[1,1]", "data.patch=4"],
    "point_transformer": [*CLASSIFIER_TRAINING, "model.stages=2"],
    "restormer": [*RESTORER_TRAINING, "model.width=8", "model.depths=[1,1]", "data.crop=32"],
    "cross_modal": [*RESTORER_TRAINING, "model.width=16", "model.blocks=1", "data.crop=48", "data.displacement=0"],
    "speech": ["model.width=32", "model.layers=1", "optim.lr=0.01", "trainer.max_steps=80"],
}
CLASSIFIERS = ["swin", "point_transformer"]
WAV_SAMPLE_RATE = 44_100  # The speech example must resample this to 8,000.
TONE_SAMPLE_COUNT = 6000


def get_overrides(name):
    return [use_example(name), f"model={name}", *SYNTHETIC_DATA[name]]


def build_data(name, *overrides):
    _, data = seqlab.build([*get_overrides(name), *overrides])
    return data


@pytest.fixture(scope="module")
def load_run(tmp_path_factory):
    """A function that loads an example's run, and trains it on first use. Tests must not modify the run."""
    run_directories = {}

    def load(name):
        overrides = get_overrides(name)  # This also makes the example's modules importable.
        if name not in run_directories:
            run_directory = tmp_path_factory.mktemp(name) / "run"
            seqlab.train([*overrides, *QUICK, *TRAINING_OVERRIDES[name], f"out={run_directory}"])
            run_directories[name] = run_directory
        return seqlab.load(run_directories[name], code=EXAMPLES / name)

    return load


def draw_shapes(shape_names, size):
    """Return a (size, size) image. An image example must be on sys.path."""
    return import_module("common.shapes").draw_shapes(shape_names, size, np.random.default_rng(9))[..., 0]


def compute_psnr(image, clean):
    """Both images have values from 0 to 255."""
    return 10 * np.log10(255**2 / np.mean((np.asarray(image, float) - clean) ** 2))


# All examples


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("swin", []),
        ("restormer", []),
        ("restormer", ["model.attention=spatial"]),
        ("point_transformer", []),
        ("cross_modal", []),
        ("cross_modal", ["model.fusion=deformable"]),
        ("speech", ["model.layers=1"]),
    ],
)
def test_model_passes_the_contract_checks(name, overrides):
    results = seqlab.check([use_example(name), f"model={name}", "model.width=16", *overrides])
    assert len(results) > 6
    for result in results:
        assert not result.fault, str(result)
        assert not result.performance_warning, str(result)


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("swin", ["data=shapes", "tune.optim.lr=[1e-3]"]),
        ("point_transformer", ["data=shape_points", "tune.optim.lr=[1e-3]"]),
        ("restormer", ["data.folder=null"]),
        ("cross_modal", ["data.folder=null"]),
        ("speech", ["data.folder=null", "data.train_strings=20"]),
    ],
)
def test_study_has_valid_variants_of_similar_size(name, overrides):
    use_example(name)
    plan = StudyPlan(spec.read_spec(str(EXAMPLES / name), overrides), Path("out"))
    check_plan(plan)
    parameter_counts = [variant.candidates[0].parameter_count for variant in plan.variants]
    assert max(parameter_counts) < 1.15 * min(parameter_counts)


@pytest.mark.parametrize("name", SYNTHETIC_DATA)
def test_result_is_marked_as_synthetic(load_run, name):
    assert load_run(name).result["synthetic"]


def run_inference(run, name, path):
    """Pass the file at `path` to the inference method of the example `name`."""
    match name:
        case "restormer":
            return run.denoise(path)
        case "cross_modal":
            Image.new("L", (64, 64)).save("visible.png")
            return run.sharpen(path, "visible.png")
        case "speech":
            return run.transcribe(path)
        case _:
            return run.classify([path])


@pytest.mark.parametrize("name", SYNTHETIC_DATA)
def test_unreadable_input_file_raises(load_run, name):
    run = load_run(name)
    suffix = "wav" if name == "speech" else "png"
    Path(f"text.{suffix}").write_text("Plain text.")
    for path in (f"text.{suffix}", f"missing.{suffix}"):
        with pytest.raises(SeqlabError, match=f"Cannot read .*{path}"):
            run_inference(run, name, path)


# swin and point_transformer


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_classifier_learns_the_shapes(load_run, name):
    assert load_run(name).result["metrics"]["test/accuracy"] > 0.7


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_classifier_classifies_an_rgb_file(load_run, name):
    run = load_run(name)
    Image.fromarray(draw_shapes(["line"], 28)).convert("RGB").save("line.png")
    assert run.classify(["line.png"]) == ["line"]


# restormer


def test_noise_has_the_configured_standard_deviation():
    batch = build_data("restormer").gather("test", np.array([0]))
    assert float((batch.degraded - batch.clean).std()) == pytest.approx(25 / 255, rel=0.03)


def test_reported_psnr_is_the_mean_over_images(load_run):
    run = load_run("restormer")
    data = build_data("restormer")
    psnrs = []
    for index in range(4):
        batch = data.gather("test", np.array([index]))
        restored = run.task.restore_image(batch.degraded[0]).clamp(0, 1)
        psnrs.append(compute_psnr(255 * restored.numpy(), 255 * batch.clean[0].numpy()))
    assert run.result["metrics"]["test/psnr"] == pytest.approx(np.mean(psnrs), abs=1e-3)


def test_evaluation_reproduces_the_stored_psnr(load_run):
    run = load_run("restormer")
    assert run.evaluate()["metrics"]["test/psnr"] == run.result["metrics"]["test/psnr"]


def test_noise_level_changes_the_data_digest(load_run):
    run = load_run("restormer")
    assert run.evaluate(["data.sigma=50"])["data_digests"]["test"] != run.result["data_digests"]["test"]


def test_denoise_improves_the_psnr_of_a_colour_image(load_run):
    run = load_run("restormer")
    grey = 64 + draw_shapes(["ellipse"] * 5, 61)[:, :43] // 2
    clean = np.dstack([grey, grey, grey])
    noisy = (clean + np.random.default_rng(0).normal(0, 25, clean.shape)).clip(0, 255).astype(np.uint8)
    Image.fromarray(noisy).save("noisy.png")
    assert compute_psnr(run.denoise("noisy.png"), clean) > compute_psnr(noisy, clean) + 2


def test_denoise_raises_for_a_16_bit_image(load_run):
    run = load_run("restormer")
    Image.fromarray(np.full((8, 8), 4000, np.uint16)).save("16_bit.png")
    with pytest.raises(SeqlabError, match="16 bits per pixel"):
        run.denoise("16_bit.png")


def test_provenance_lists_the_symlinked_modules(load_run):
    provenance = read_run_json(load_run("restormer").path, "provenance.json")
    assert "common/restoration.py" in provenance["source"]["files"]


def test_run_loads_from_its_stored_code(load_run):
    run_directory = load_run("restormer").path
    Image.new("RGB", (43, 61)).save("image.png")
    assert seqlab.load(run_directory, code=run_directory / "code").denoise("image.png").size == (43, 61)


# cross_modal


def write_sensor_pair():
    """Write thermal.png with 8 × 8 pixels and visible.png with 128 × 128, and return the 64 × 64 target."""
    clean = draw_shapes(["rectangle"] * 5, 64)
    scene = Image.fromarray(clean)
    scene.reduce(8).save("thermal.png")
    scene.resize((128, 128), Image.NEAREST).convert("RGB").save("visible.png")
    return clean


def test_sharpen_has_a_higher_psnr_than_bicubic_upsampling(load_run):
    run = load_run("cross_modal")
    clean = write_sensor_pair()
    bicubic = Image.open("thermal.png").resize((64, 64), Image.BICUBIC)
    assert compute_psnr(run.sharpen("thermal.png", "visible.png"), clean) > compute_psnr(bicubic, clean) + 1


def test_sharpen_raises_if_the_visible_image_is_too_small(load_run):
    run = load_run("cross_modal")
    write_sensor_pair()
    with pytest.raises(SeqlabError, match="at least 8 times its width and height"):
        run.sharpen("visible.png", "thermal.png")


def build_displaced_batch(displacement):
    return build_data("cross_modal", f"data.displacement={displacement}").gather("test", np.array([1]))


def compute_guide_correlation(batch):
    """Correlate the guide with the detail that the thermal input lacks. Both synthetic sensors show the same image."""
    thermal, guide = batch.degraded.unbind(-1)
    missing_detail = batch.clean[..., 0] - thermal
    return np.corrcoef(missing_detail.flatten(), guide.flatten())[0, 1]


def test_displacement_does_not_change_the_thermal_images():
    aligned = build_displaced_batch(0)
    displaced = build_displaced_batch(4)
    assert torch.equal(displaced.clean, aligned.clean)
    assert torch.equal(displaced.degraded[..., 0], aligned.degraded[..., 0])


def test_displacement_misaligns_the_guide():
    assert compute_guide_correlation(build_displaced_batch(0)) > 0.95
    assert compute_guide_correlation(build_displaced_batch(4)) < 0.7


# speech


def generate_tone(digit):
    """Return the synthetic speaker's sine wave for `digit`, at WAV_SAMPLE_RATE."""
    return np.sin(2 * np.pi * 300 * (digit + 1) * np.arange(TONE_SAMPLE_COUNT) / WAV_SAMPLE_RATE)


def write_stereo_digit(path, digit):
    samples = np.pad(generate_tone(digit), (0, 2000))
    wavfile.write(path, WAV_SAMPLE_RATE, (9000 * np.column_stack([samples, samples])).astype(np.int16))


def write_two_utterances(path):
    """Write two digits with long pauses around them, and with background noise."""
    samples = np.concatenate([np.zeros(30_000), generate_tone(1), np.zeros(32_000), generate_tone(5), np.zeros(30_000)])
    wavfile.write(path, WAV_SAMPLE_RATE, samples + np.random.default_rng(0).normal(0, 0.003, len(samples)))


def test_recognizer_learns_the_tones(load_run):
    assert load_run("speech").result["metrics"]["test/wer"] < 0.6


def test_word_error_rate_matches_the_stored_predictions(load_run):
    run = load_run("speech")
    errors = []
    for line in (run.path / "predictions/test.tsv").read_text().splitlines():
        reference, prediction = line.split("\t")  # Each reference is one word.
        errors.append(prediction != reference)
    assert run.result["metrics"]["test/wer"] == np.mean(errors)


def test_transcribe_resamples_a_stereo_file(load_run):
    write_stereo_digit("one.wav", 1)
    assert load_run("speech").transcribe("one.wav") == "one"


def test_recording_is_split_at_pauses():
    use_example("speech")
    sound = import_module("sound")
    write_two_utterances("two.wav")
    utterances = sound.split_utterances(sound.read_wav(Path("two.wav")))
    durations = [len(samples) / 8000 for samples in utterances]
    expected_duration = TONE_SAMPLE_COUNT / WAV_SAMPLE_RATE + 0.13  # With a margin on each side.
    assert durations == pytest.approx([expected_duration, expected_duration], abs=0.03)


def test_transcribe_returns_a_word_for_each_utterance(load_run):
    write_two_utterances("two.wav")
    assert len(load_run("speech").transcribe("two.wav").split()) == 2


@pytest.mark.parametrize(
    ("samples", "message"),
    [(np.zeros(8000), "silent"), (np.ones(490_000), "lasts 61.25 seconds")],
    ids=["silent", "long"],
)
def test_transcribe_raises_for_unusable_audio(load_run, samples, message):
    run = load_run("speech")
    wavfile.write("unusable.wav", 8000, samples)
    with pytest.raises(SeqlabError, match=message):
        run.transcribe("unusable.wav")


def build_recorded_data(*overrides):
    """Write recordings by the training speaker "a" and the two default held-out speakers, and build their data."""
    Path("digits/recordings").mkdir(parents=True)
    for digit, speaker in [(1, "a"), (2, "a"), (3, "theo"), (4, "yweweler")]:
        write_stereo_digit(f"digits/recordings/{digit}_{speaker}_0.wav", digit)
    return build_data("speech", "data.folder=digits", "data.train_strings=1", *overrides)


def test_recordings_are_split_by_speaker():
    data = build_recorded_data()
    transcripts = {}
    for split in ("train", "val", "test"):
        transcripts[split] = sorted(data.get_transcripts(split, np.arange(data.count(split))))
    assert transcripts == {"train": ["one", "two"], "val": ["three"], "test": ["four"]}


def test_evaluation_on_a_training_speaker_raises():
    data = build_recorded_data()
    data.test_speaker = "a"
    with pytest.raises(SeqlabError, match="test_speaker=a is among the run's training speakers"):
        data.load_split("test", data.metadata(), None)


def test_equal_val_and_test_speakers_raise():
    with pytest.raises(SeqlabError, match="must differ"):
        build_recorded_data("data.test_speaker=theo")
