"""Per-image metrics of a batch [B, H, W, C] with values from 0 to 1."""

import jax.numpy as jnp
from jax import Array

from acnn_jax.data.sources import Batch

SSIM_WINDOW_SIZE = 7

_LOSS_MSE_OFFSET = 1e-4  # 40 dB. Without it, textureless crops would dominate the loss.
_MIN_MSE = 1e-10  # Limits the PSNR of identical images to 100 dB.


def compute_log_mse_loss(restored: Array, batch: Batch) -> Array:
    """Returns approximately -PSNR, so that the loss weights the images as the metric does."""
    return 10 * jnp.log10(compute_mse(restored, batch["sharp"]) + _LOSS_MSE_OFFSET)


def compute_restoration_metrics(restored: Array, batch: Batch) -> dict[str, Array]:
    """Scores `restored` and the input `batch["image"]` against the ground truth, "sharp"."""
    input_psnr, output_psnr = (compute_psnr(x, batch["sharp"]) for x in (batch["image"], restored))
    return {
        "psnr_gain_db": output_psnr - input_psnr,
        "psnr_db": output_psnr,
        "input_psnr_db": input_psnr,
        "ssim": compute_ssim(restored, batch["sharp"]),
        "input_ssim": compute_ssim(batch["image"], batch["sharp"]),
    }


def compute_mse(image: Array, reference: Array) -> Array:
    return ((image - reference) ** 2).mean((1, 2, 3))


def compute_psnr(image: Array, reference: Array) -> Array:
    return -10 * jnp.log10(jnp.maximum(compute_mse(image, reference), _MIN_MSE))


def compute_ssim(image: Array, reference: Array) -> Array:
    """Computes SSIM (Wang et al., 2004) as scikit-image does: uniform 7x7 window, per channel."""
    x, y = _compute_local_mean(image), _compute_local_mean(reference)
    bessel_factor = SSIM_WINDOW_SIZE**2 / (SSIM_WINDOW_SIZE**2 - 1)
    variance_sum = bessel_factor * (_compute_local_mean(image**2 + reference**2) - x**2 - y**2)
    covariance = bessel_factor * (_compute_local_mean(image * reference) - x * y)
    luminance = (2 * x * y + 0.01**2) / (x**2 + y**2 + 0.01**2)
    return (luminance * (2 * covariance + 0.03**2) / (variance_sum + 0.03**2)).mean((1, 2, 3))


def _compute_local_mean(x: Array) -> Array:
    window = SSIM_WINDOW_SIZE
    row_filter, column_filter = (
        jnp.triu(jnp.tri(size - window + 1, size, window - 1)) / window for size in x.shape[1:3]
    )
    return jnp.einsum("ih,bhwc,jw->bcij", row_filter, x, column_filter, precision="highest")
