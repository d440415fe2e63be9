"""The layer shapes that are timed."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Case(NamedTuple):
    """The shapes of one convolution layer and its input."""

    batch_size: int
    spatial_shape: tuple[int, ...]
    in_channels: int
    out_channels: int
    kernel_size: tuple[int, ...]
    groups: int = 1

    def __str__(self) -> str:
        spatial, kernel = map(format_shape, (self.spatial_shape, self.kernel_size))
        channels = f"{self.in_channels} -> {self.out_channels}"
        groups = f", {self.groups} groups" if self.groups > 1 else ""
        return f"{self.batch_size}, {spatial}, {channels}, {kernel}{groups}"

    def create_arrays(self) -> list[NDArray[np.float32]]:
        """Returns random inputs, per-sample kernels and a cotangent of the outputs."""
        rng = np.random.default_rng(0)
        shapes = (
            (*self.spatial_shape, self.in_channels),
            (*self.kernel_size, self.in_channels // self.groups, self.out_channels),
            (*self.spatial_shape, self.out_channels),
        )
        return [rng.standard_normal((self.batch_size, *shape), np.float32) for shape in shapes]


def format_shape(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))


MAP_CASE = Case(4, (60, 80), 32, 32, (3, 3))
TILE_CASES = [Case(2, (128, 128), channels, channels, (3, 3)) for channels in (16, 32, 64)]
CASES = [
    # The paper's layers: digits, counting, deconvolution.
    Case(128, (28, 28), 1, 32, (3, 3)),
    Case(64, (33, 33), 1, 32, (5, 5)),
    Case(64, (17, 17), 32, 32, (5, 5)),
    Case(32, (33, 33), 40, 40, (5, 5)),
    Case(4, (184, 184), 3, 12, (121, 1)),
    Case(4, (184, 184), 12, 12, (1, 121)),
    # Other common shapes.
    Case(1, (200, 150), 16, 16, (3, 3)),
    Case(16, (14, 14), 128, 128, (3, 3)),
    Case(8, (56, 56), 32, 32, (3, 3), groups=32),
    Case(32, (1000,), 16, 16, (9,)),
    Case(2, (24, 24, 24), 8, 8, (3, 3, 3)),
]
