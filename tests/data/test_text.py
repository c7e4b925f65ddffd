"""Decoding, tokenising, downloading and batching text."""

import functools
import hashlib
import http.server
import io
import threading
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from seqlab import SeqlabError
from seqlab.data import downloads
from seqlab.data.batching import count_batches, make_shuffled_batches
from seqlab.data.text import decode_lines, detect_encoding
from seqlab.data.tokenizer import Tokenizer

from helpers import generate_english

FILE_CONTENT = b"complete\n"


@pytest.mark.slow
@given(st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\n\r\0\ufeff"))))
def test_any_lines_are_decoded_unchanged(lines):
    file = io.BytesIO("".join(f"{line}\n" for line in lines).encode())
    assert list(decode_lines(file, "test")) == lines


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_the_encoding_is_detected_from_the_whole_file(encoding):
    text = "store,date,units\n" + "Bonn,2020-01-01,5\n" * 20_000 + "Köln,2020-01-01,7\n"
    path = Path("a.csv")
    path.write_bytes(text.encode(encoding))
    assert path.read_text(detect_encoding(path)).removeprefix("\ufeff") == text


def test_a_short_utf_8_file_is_not_detected_as_windows_1252():
    Path("a.csv").write_text("datum,Umsatz €\n2020-01-01,3\n", "utf-8")
    assert detect_encoding(Path("a.csv")) == "utf-8"


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer.fit(generate_english(50), 400)


@given(
    st.sampled_from(["你好，世界！", "5 m² …", "  a  b\t"])
    | st.text(st.characters(codec="utf-8", exclude_characters="▁"))
)
def test_any_text_round_trips_through_the_tokenizer(tokenizer, text):
    (tokens,) = tokenizer.encode([text])
    assert tokenizer.decode(tokens) == text


def test_long_lines_count_towards_the_vocabulary():
    (tokens,) = Tokenizer.fit(["short", "zebra " * 1000], 400).encode(["zebra"])
    assert len(tokens) == 2  # One piece and END.


@pytest.fixture
def base_url(tmp_path, monkeypatch):
    """Serve served/train.en on localhost, with a known checksum."""
    (tmp_path / "served").mkdir()
    (tmp_path / "served" / "train.en").write_bytes(FILE_CONTENT)
    monkeypatch.setitem(downloads.CHECKSUMS, "set/train.en", hashlib.sha256(FILE_CONTENT).hexdigest())
    monkeypatch.setenv("SEQLAB_DATA", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "served")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


def test_a_missing_file_is_downloaded(base_url):
    assert downloads.fetch_file("set/train.en", base_url).read_bytes() == FILE_CONTENT


def test_a_corrupt_cached_file_is_an_error(base_url):
    downloads.fetch_file("set/train.en", base_url).write_bytes(FILE_CONTENT[:3])
    with pytest.raises(SeqlabError, match=r"train\.en fails its checksum"):
        downloads.fetch_file("set/train.en", base_url)


@pytest.mark.parametrize("break_file", [Path.unlink, lambda path: path.write_bytes(b"other")], ids=["missing", "wrong"])
def test_a_failed_download_names_the_url_and_the_destination(base_url, tmp_path, break_file):
    break_file(Path("served/train.en"))
    destination = tmp_path / "cache/set/train.en"
    with pytest.raises(SeqlabError, match=f"Fetch {base_url}train.en\nand save it as {destination}"):
        downloads.fetch_file("set/train.en", base_url)
    assert not destination.exists()


@given(st.lists(st.integers(1, 60), min_size=1, max_size=80), st.integers(1, 300), st.integers(0, 9))
def test_an_epoch_has_every_example_once_within_the_budget(lengths, budget, seed):
    lengths = np.array(lengths, np.int32)
    batches = make_shuffled_batches(lengths, lengths, budget, np.random.default_rng(seed))
    assert sorted(np.concatenate(batches)) == list(range(len(lengths)))
    assert len(batches) == count_batches(lengths, budget)
    for batch in batches:
        assert 0 < lengths[batch].sum() <= budget + lengths.max()
