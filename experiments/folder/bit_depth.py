"""The white level of a dataset's 16-bit files. All share one, which the run stores."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from acnn_jax.data.cache import cache_by_file_status
from acnn_jax.data.decoding import decode_image, has_high_bit_depth, open_image
from acnn_jax.data.images import get_bit_depth
from acnn_jax.data.sources import DatasetInfo


def measure_bit_depth(files: Iterable[Path], info: DatasetInfo | None) -> dict[str, int]:
    """Returns the fact "bit_depth" of `info`, or else of `files`. 8-bit files have none."""
    if info:
        return {key: value for key, value in info.facts.items() if key == "bit_depth"}
    max_depth = 0
    for path in files:
        max_depth = max(max_depth, _read_bit_depth(path))
        if max_depth == 16:
            break
    return {"bit_depth": max_depth} if max_depth else {}


def get_stored_bit_depth(facts: Mapping[str, Any]) -> int:
    return int(facts.get("bit_depth", 16))


def get_bytes_per_value(facts: Mapping[str, Any]) -> int:
    return 2 if "bit_depth" in facts else 1


@cache_by_file_status
def _read_bit_depth(path: Path) -> int:
    """Returns the number of bits that a 16-bit file uses, or 0 for an 8-bit file."""
    with open_image(path) as file:
        if not has_high_bit_depth(file):
            return 0
    return get_bit_depth(decode_image(path).color)
