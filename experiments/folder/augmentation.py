"""Random changes to a training image that leave its side values true."""

import numpy as np
from ml_collections import ConfigDict
from numpy.typing import NDArray

# If every image is shifted, a network underfits aligned images, such as cropped faces.
_SHIFT_PROBABILITY = 0.5


def augment_image(
    image: NDArray[np.float32], config: ConfigDict, rng: np.random.Generator
) -> NDArray[np.float32]:
    """Shifts `image` [S, S, C], scales its exposure and, on request, mirrors it.

    `config` is the `data` section. A run directory that was stored without its keys `shift`,
    `exposure` and `flip` has no augmentation.
    """
    size = len(image)
    max_shift = round(config.get("shift", 0.0) * size) if rng.random() < _SHIFT_PROBABILITY else 0
    for axis, shift in enumerate(rng.integers(-max_shift, max_shift, 2, endpoint=True)):
        image = image.take(np.arange(size) + shift, axis, mode="clip")
    if config.get("flip", False) and rng.random() < 0.5:
        image = image[:, ::-1]
    gain = np.float32(rng.lognormal(sigma=config.get("exposure", 0.0)))
    return np.asarray(np.minimum(image * gain, 1))
