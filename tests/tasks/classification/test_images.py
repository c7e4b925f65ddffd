"""Reading directories and IDX files of images, and classifying images."""

import gzip
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import seqlab
from seqlab import SeqlabError

from helpers import get_image_overrides, load_experiment, write_images, write_labelled


def load_data(*overrides):
    return load_experiment(get_image_overrides(*overrides)).data


def write_idx(path, array):
    header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
    Path(path).write_bytes(gzip.compress(header + array.tobytes()))


def test_a_directory_and_idx_files_give_the_same_test_images():
    pixels, labels = write_images()
    write_idx("x.gz", pixels)
    write_idx("y.gz", labels)
    Path("images/0/.DS_Store").write_text("x")
    directory_images = load_data().items["test"].inputs
    idx_images = load_data("data.train=[x.gz,y.gz]").items["test"].inputs
    assert sorted(map(bytes, directory_images)) == sorted(map(bytes, idx_images))


def test_the_size_does_not_change_the_test_digest():
    write_images()
    assert load_data("data.size=8").scored_digest("test") == load_data().scored_digest("test")


def test_patches_are_normalised_and_in_row_major_order():
    write_images()
    data = load_data()
    patches = data.gather("test", np.array([0])).inputs.numpy()
    assert patches.shape == (6, 16)
    expected = data.items["test"].inputs[0, 4:8, 4:8].flatten()
    np.testing.assert_allclose(patches[4] * data.fitted["deviation"] + data.fitted["mean"], expected, atol=1e-3)


@pytest.mark.parametrize(("max_side", "overrides"), [(20, []), (90, []), (20, ["data.size=8"])])
def test_an_image_gives_the_same_pixels_in_training_and_in_inference(max_side, overrides):
    rng = np.random.default_rng(0)
    paths = [f"images/{index % 2}/{index:02}.png" for index in range(30)]
    for path in paths:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(256, size=(*rng.integers(5, max_side, size=2), 4), dtype=np.uint8)
        Image.fromarray(pixels).convert(rng.choice(["L", "1", "P", "RGB", "RGBA"])).save(path)
    data = load_data(*overrides)
    loaded_images = np.concatenate([items.inputs for items in data.items.values()])
    assert sorted(map(bytes, loaded_images)) == sorted(map(bytes, data.parse_inputs(paths)))


def write_dim_16_bit_images():
    """Write constant images to the classes `A` and `a`, and return the class of each pixel value."""
    labels = {}
    for index in range(40):
        labels[5 * index] = "Aa"[index % 2]
        directory = Path("images", labels[5 * index])
        directory.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.full((4, 4), 5 * index, np.uint16)).save(directory / f"{index}.png")
    return labels


def test_dim_16_bit_images_keep_their_range():
    expected = write_dim_16_bit_images()
    actual = {}
    for items in load_data().items.values():
        actual.update(zip(items.inputs.max(axis=(1, 2, 3)).tolist(), items.labels, strict=True))
    assert actual == expected


def test_directories_that_differ_in_letter_case_are_two_classes():
    write_dim_16_bit_images()
    assert load_data().classes == ["A", "a"]


@pytest.mark.parametrize(
    ("empty_files", "message"),
    [
        (["train/a/1.png", "valid/a/1.png"], "holds splits, not classes"),
        (["a/1.heic"], r"1\.heic is not in an image format"),
        (["a/broken.JPG"], r"Cannot read the image .*broken\.JPG"),
        (["1.png"], "no images in a subdirectory for each class"),
    ],
)
def test_the_error_for_an_invalid_directory_names_its_cause(empty_files, message):
    for name in empty_files:
        Path("images", name).parent.mkdir(parents=True)
        Path("images", name).touch()
    with pytest.raises(SeqlabError, match=message):
        load_data()


@pytest.mark.parametrize(
    ("source", "message"),
    [("[y.gz,x.gz]", "not an IDX file of images"), ("[x.gz,y.gz]", "has 120 images but .* has 119 labels")],
)
def test_the_error_for_invalid_idx_files_names_its_cause(source, message):
    write_idx("x.gz", np.zeros((120, 8, 12), np.uint8))
    write_idx("y.gz", np.zeros(119, np.uint8))
    with pytest.raises(SeqlabError, match=message):
        load_data(f"data.train={source}")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A ViT whose classes are the positions of a bright patch."""
    directory = tmp_path_factory.mktemp("images")
    with chdir(directory):
        write_images()
        return seqlab.train(get_image_overrides("trainer.max_steps=150", "optim.lr=2e-2", out=directory / "run"))


@pytest.mark.slow
class TestTrainedRun:
    def test_the_position_of_the_patch_is_learnt(self, run):
        assert run.result["metrics"]["test/accuracy"] == 1

    def test_an_image_of_another_mode_size_or_depth_is_classified(self, run):
        pixels, labels = write_images()
        Image.fromarray(pixels[1]).convert("RGBA").resize((24, 16)).save("large.png")
        Image.fromarray(pixels[0].astype(np.uint16) * 257).save("16_bit.png")
        assert run.classify(["large.png", "16_bit.png"]) == [str(labels[1]), str(labels[0])]

    def test_one_by_one_yields_a_class_before_it_reads_the_next_input(self, run):
        write_images()
        inputs = iter(["images/1/1.png", "unread"])
        assert next(run.classify_stream(inputs, one_by_one=True)) == "1"
        assert next(inputs) == "unread"

    def test_evaluation_on_texts_is_an_error(self, run):
        write_labelled()
        with pytest.raises(SeqlabError, match="classifies images, not texts"):
            run.evaluate(["data=labelled", "data.test=a.csv"])

    def test_inspection_draws_the_patches_and_the_confusion_matrix(self, run):
        write_images()
        assert run.inspect("images/1/1.png").write("page").exists()
        assert Path("page/patches.png").exists()
        assert Path("page/confusion.png").exists()
