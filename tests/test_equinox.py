"""The Equinox example in the manual."""

import re
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
from jax import lax

from acnn_jax import manifold


def test_equinox_example_has_gradients_and_matches_lax():
    page = (Path(__file__).parents[1] / "docs/own-network.md").read_text("utf-8")
    example = re.search(r"```python\n(import equinox.*?)```", page, re.DOTALL)[1]
    exec(example, namespace := {"__name__": __name__})
    assert namespace["gradients"].params["kernel_basis"].any()

    rng = np.random.default_rng(0)
    layer = jax.tree.map(lambda leaf: rng.standard_normal(leaf.shape, "f"), namespace["layer"])
    images, sides = rng.standard_normal((2, 3, 5, 4), "f"), rng.standard_normal((2, 2), "f")
    outputs = eqx.filter_jit(eqx.filter_vmap(layer))(images, sides)
    for actual, image, side in zip(outputs, images, sides, strict=True):
        kernel, bias = jax.jit(manifold.apply)(layer.params, jax.numpy.asarray(side))
        layout = "NCHW", "HWIO", "NCHW"
        (expected,) = lax.conv_general_dilated(
            image[None], kernel, (1, 1), "SAME", None, None, layout
        )
        np.testing.assert_allclose(actual, expected + bias[:, None, None], atol=1e-4)
