"""Public files, downloaded once into a cache and verified against downloads.sha256."""

import os
from pathlib import Path

import pooch

from seqlab.errors import SeqlabError
from seqlab.utils.files import compute_sha256

_LISTING = Path(__file__).with_suffix(".sha256").read_text().splitlines()
CHECKSUMS = {name: checksum for checksum, name in map(str.split, _LISTING)}


def fetch_file(name: str, base_url: str) -> Path:
    """Return the cached copy of `name`, which has the form DIRECTORY/FILE. Download it from `base_url` if it is missing."""
    if name not in CHECKSUMS:
        raise SeqlabError(f"{name} is not among the files whose checksums are in data/downloads.sha256.")
    cache_directory = pooch.os_cache("seqlab") / "data"
    if os.environ.get("SEQLAB_DATA"):
        cache_directory = Path(os.environ["SEQLAB_DATA"]).expanduser()
    path = cache_directory / name
    url = base_url + path.name
    if not path.exists():
        try:
            pooch.retrieve(url, f"sha256:{CHECKSUMS[name]}", fname=path.name, path=path.parent)
        except (OSError, ValueError) as error:
            raise SeqlabError(
                f"Could not download {name} ({type(error).__name__}).\n"
                f"Fetch {url}\nand save it as {path}, or set SEQLAB_DATA to a directory that contains it."
            ) from error
    elif compute_sha256(path) != CHECKSUMS[name]:
        raise SeqlabError(
            f"{path} fails its checksum: it is truncated or modified.\n"
            f"Delete it to download it again, or replace it with {url}"
        )
    return path
