"""Identifies images by their decoded pixels, and finds duplicates in linear time."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import scipy.sparse
from jaxtyping import Int, UInt8
from PIL import Image

type Identities = UInt8[np.ndarray, "N IDENTITY_BYTES"]
"""For each image, a digest of its pixels, followed by the signature of its thumbnail's edges."""

type Links = Int[np.ndarray, "2 L"]
"""Pairs of indices."""

# Run directories store identities, so these three values are part of their format.
_DIGEST_BYTES, _THUMBNAIL_SIZE, _MIN_EDGE_CONTRAST = 16, 16, 3
_EDGE_COUNT = 2 * _THUMBNAIL_SIZE * (_THUMBNAIL_SIZE - 1)
IDENTITY_BYTES = _DIGEST_BYTES + 2 * _EDGE_COUNT // 8

# The Jaccard index of two signatures is at least 0.60 for consecutive frames of Mall (150 frames),
# and at most 0.49 for distinct photos of Flickr8k (400 photos).
_MIN_SIMILARITY = 0.6
# Distinct images that are mostly flat, such as digits, can have the same few edges.
_MIN_EDGE_COUNT = _EDGE_COUNT // 2
_HASH_TABLE_COUNT, _HASH_BYTES = 32, 8


def compute_identity(pixels: UInt8[np.ndarray, "H W 3"]) -> bytes:
    pixels = np.ascontiguousarray(pixels)
    digest = hashlib.sha256(str(pixels.shape).encode())
    digest.update(pixels.data)
    gray = Image.fromarray(pixels).convert("L")
    thumbnail = np.asarray(gray.resize((_THUMBNAIL_SIZE,) * 2, Image.Resampling.BOX), np.int16)
    gradients = np.concatenate([np.diff(thumbnail, axis=axis).ravel() for axis in (0, 1)])
    edges = np.stack([gradients >= _MIN_EDGE_CONTRAST, gradients <= -_MIN_EDGE_CONTRAST], -1)
    return digest.digest()[:_DIGEST_BYTES] + np.packbits(edges).tobytes()


def stack_identities(identities: Iterable[bytes]) -> Identities:
    return np.frombuffer(b"".join(identities), np.uint8).reshape(-1, IDENTITY_BYTES)


def read_identities[Item](
    read: Callable[[Item], UInt8[np.ndarray, "H W 3"]], items: Sequence[Item]
) -> Identities:
    """Decodes `items` in parallel. `read` must be thread-safe."""
    with ThreadPoolExecutor(4) as pool:
        return stack_identities(pool.map(lambda item: compute_identity(read(item)), items))


def index_identities(identities: Identities) -> tuple[Identities, Int[np.ndarray, " N"]]:
    """Returns the distinct identities in sorted order, and each image's index in them."""
    digests = np.ascontiguousarray(identities[:, :_DIGEST_BYTES]).view(f"S{_DIGEST_BYTES}")[:, 0]
    _, first_indices, indices = np.unique(digests, return_index=True, return_inverse=True)
    return identities[first_indices], indices


def find_near_duplicates(identities: Identities) -> Links:
    """Links similar images, such as frames of a static camera and re-encoded copies.

    Each hash table sorts the images by a random sample of their signatures' bits, and compares
    only neighbors in that order.
    """
    signatures = np.ascontiguousarray(identities[:, _DIGEST_BYTES:])
    edge_counts = np.bitwise_count(signatures).sum(1, dtype=np.int32)
    indices = np.flatnonzero(edge_counts >= _MIN_EDGE_COUNT)
    signatures, edge_counts = signatures[indices], edge_counts[indices]
    words, links = signatures.view(np.uint64), []
    rng = np.random.RandomState(0)  # Its stream is the same in every NumPy version.
    for _ in range(_HASH_TABLE_COUNT):
        bits = rng.permutation(2 * _EDGE_COUNT)[: 8 * _HASH_BYTES]
        keys = np.packbits(signatures[:, bits // 8] & (1 << bits % 8).astype(np.uint8), axis=1)
        order = np.argsort(np.ascontiguousarray(keys).view(">u8")[:, 0], kind="stable")
        pairs, sorted_words = np.stack([order[:-1], order[1:]]), words[order]
        intersections = np.bitwise_count(sorted_words[:-1] & sorted_words[1:]).sum(1, np.int32)
        unions = edge_counts[pairs].sum(0) - intersections
        links.append(indices[pairs[:, intersections >= _MIN_SIMILARITY * unions]])
    return np.concatenate(links, 1)


def label_components(node_count: int, links: Links) -> Int[np.ndarray, " node_count"]:
    graph = scipy.sparse.coo_array((np.ones(links.shape[1]), tuple(links)), (node_count,) * 2)
    return np.asarray(scipy.sparse.csgraph.connected_components(graph, directed=False)[1])
