import jax
import numpy as np
import pytest
import scipy.signal
import skimage.data
import skimage.metrics
import skimage.restoration
from acnn_jax.experiments.common import image_metrics
from acnn_jax.experiments.deconvolution import classical
from acnn_jax.experiments.deconvolution.blur import BLUR_FAMILIES
from acnn_jax.experiments.deconvolution.spectra import FourierGrid
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, cg

SCENE = skimage.data.astronaut()[60:160, 170:290].astype(np.float32) / 255
PSF = BLUR_FAMILIES["motion"].compute_psf({"length": 7, "angle": 30}).astype(np.float32)
BLURRED = scipy.signal.convolve(SCENE, PSF[..., None], "valid")


def test_psnr_and_ssim_match_scikit_image_on_8_bit_images():
    blurred, sharp = (np.rint(255 * x).astype(np.uint8) for x in (BLURRED, SCENE[20:-20, 20:-20]))
    image, reference = blurred[None] / np.float32(255), sharp[None] / np.float32(255)
    expected_psnr = skimage.metrics.peak_signal_noise_ratio(sharp, blurred)
    assert image_metrics.compute_psnr(image, reference) == pytest.approx(expected_psnr)
    expected_ssim = skimage.metrics.structural_similarity(blurred, sharp, channel_axis=-1)
    assert image_metrics.compute_ssim(image, reference) == pytest.approx(expected_ssim, abs=1e-4)
    assert image_metrics.compute_psnr(image, image) == pytest.approx(100)


def test_wiener_matches_least_squares_with_unknown_boundary(monkeypatch):
    monkeypatch.setattr(classical, "_BOUNDARY_ITERATIONS", 60)
    (height, width), penalty_weight = SCENE.shape[:2], 0.01
    d_rows, d_columns = (sparse.eye(n - 1, n, 1) - sparse.eye(n - 1, n) for n in (height, width))
    laplacian = sparse.kronsum(d_columns.T @ d_columns, d_rows.T @ d_rows)

    def apply_adjoint(image):
        return scipy.signal.correlate(image, PSF.astype(float), "full").ravel()

    def apply_normal_operator(x):
        blurred = scipy.signal.convolve(x.reshape(height, width), PSF, "valid")
        return apply_adjoint(blurred) + penalty_weight * laplacian @ x

    matrix = LinearOperator(laplacian.shape, apply_normal_operator)
    expected = cg(matrix, apply_adjoint(BLURRED[..., 0]), rtol=1e-6)[0].reshape(height, width)
    restored = jax.jit(classical.deconvolve_wiener)(
        BLURRED[None], PSF[None], np.float32([[penalty_weight]])
    )
    # The only difference is the periodic boundary, 20 pixels outside the image.
    error = abs(restored[0, ..., 0] - expected[20:-20, 20:-20])
    assert error.mean() < 5e-4
    assert error.max() < 0.008


@pytest.mark.parametrize("level", [0, 0.5, 1])
def test_wiener_preserves_constant_image(level):
    image, psf = (
        np.full((1, 20, 24, 3), level, "f"),
        BLUR_FAMILIES["disk"].compute_psf({"radius": 3}),
    )
    restored = jax.jit(classical.deconvolve_wiener)(image, psf[None], np.full((1, 1), 0.01))
    np.testing.assert_allclose(restored, image, atol=1e-3)


def test_richardson_lucy_matches_scikit_image_in_interior_and_has_less_border_error():
    actual = classical.deconvolve_richardson_lucy(BLURRED[None], PSF[None], np.float32([[60]]))[
        0, ..., 0
    ]
    reference = skimage.restoration.richardson_lucy(BLURRED[..., 0], PSF, 60, clip=False)
    sharp = SCENE[20:-20, 20:-20, 0]
    assert abs(actual - reference)[22:-22, 30:-30].mean() < 0.003
    assert ((actual - sharp) ** 2).mean() < ((BLURRED[..., 0] - sharp) ** 2).mean() / 2
    assert abs(actual - sharp)[0].mean() < abs(reference - sharp)[0].mean() / 2


def test_fourier_grid_filter_matches_convolution():
    grid = FourierGrid(*SCENE.shape[:2])
    scene = grid.apply_filter(SCENE[None, None, ..., 0], grid.compute_otf(PSF[None]))
    np.testing.assert_allclose(
        grid.crop_image(scene)[0, 0, 20:-20, 20:-20], BLURRED[..., 0], atol=1e-5
    )


@pytest.mark.parametrize("optimum", [(0.001, 30.0), (5.0, 0.02)])
def test_coordinate_search_finds_optimum_in_either_direction(optimum):
    actual = classical._coordinate_search(lambda x: -(np.log(x / optimum) ** 2).sum(), (0.1, 1.0))
    np.testing.assert_allclose(np.log(actual), np.log(optimum), atol=np.log(1.5) / 2)
