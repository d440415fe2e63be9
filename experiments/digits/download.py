"""Downloads MNIST's four files to the cache directory, and verifies their checksums."""

import hashlib
import logging
from pathlib import Path

import requests

from acnn_jax.errors import UsageError
from acnn_jax.files import get_cache_directory, write_atomically

from .idx import Digits, read_idx_directory

MIRROR = "https://storage.googleapis.com/cvdf-datasets/mnist"
# The size in bytes and the SHA-256 of each gzipped file.
CHECKSUMS = {
    "train-images-idx3-ubyte": (
        9912422,
        "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
    ),
    "train-labels-idx1-ubyte": (
        28881,
        "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
    ),
    "t10k-images-idx3-ubyte": (
        1648877,
        "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
    ),
    "t10k-labels-idx1-ubyte": (
        4542,
        "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
    ),
}

_TIMEOUT_SECONDS = 10
_log = logging.getLogger(__name__)


def download_mnist() -> dict[str, Digits]:
    """Reads MNIST from the cache, after downloading any file that is missing or corrupt."""
    directory = get_cache_directory() / "mnist"
    for name, checksum in CHECKSUMS.items():
        path = directory / f"{name}.gz"
        if not path.is_file() or _compute_checksum(path.read_bytes()) != checksum:
            _download_file(f"{MIRROR}/{path.name}", path, checksum)
    return read_idx_directory(directory)


def _download_file(url: str, path: Path, checksum: tuple[int, str]) -> None:
    _log.info("Downloading %s to %s.", url, path.parent)
    try:
        response = requests.get(url, timeout=_TIMEOUT_SECONDS)
        response.raise_for_status()
        if _compute_checksum(response.content) != checksum:
            raise _create_download_error(f"{path.name} does not match its checksum")
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, response.content)
    except OSError as error:  # Also the base class of the exceptions of `requests`.
        raise _create_download_error(str(error)) from error


def _compute_checksum(content: bytes) -> tuple[int, str]:
    return len(content), hashlib.sha256(content).hexdigest()


def _create_download_error(cause: str) -> UsageError:
    file_names = ", ".join(f"{name}.gz" for name in CHECKSUMS)
    return UsageError(
        f"Could not download MNIST ({cause}).\nSave {file_names} from {MIRROR} in any "
        "directory, and pass --config.data.source=DIRECTORY to train, or --data=DIRECTORY to "
        "evaluate or reproduce."
    )
