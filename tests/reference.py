"""Reference implementations in float64 NumPy. They share no code with the package."""

import numpy as np


def _list_index_triples(spatial_shape, window, strides, padding, input_dilation, kernel_dilation):
    """Returns the output shape, and each (output index, tap, input index) that is not padding."""
    axes = list(
        zip(spatial_shape, window, strides, padding, input_dilation, kernel_dilation, strict=True)
    )
    output_shape = [
        max(0, ((size - 1) * input_step + low + high - (taps - 1) * kernel_step) // stride + 1)
        for size, taps, stride, (low, high), input_step, kernel_step in axes
    ]
    triples = []
    for position in np.ndindex(*output_shape):
        for tap in np.ndindex(*window):
            source = []
            for output_index, tap_index, axis in zip(position, tap, axes, strict=True):
                size, _, stride, (low, _), input_step, kernel_step = axis
                dilated_index = output_index * stride + tap_index * kernel_step - low
                index, remainder = divmod(dilated_index, input_step)
                source.append(index if not remainder and 0 <= index < size else None)
            if None not in source:
                triples.append((position, tap, tuple(source)))
    return output_shape, triples


def conv(x, kernel, strides, padding, input_dilation, kernel_dilation, groups, rng):
    """Returns y, a random cotangent dy, and the gradients of sum(y * dy) for x and the kernel."""
    x, kernel = np.asarray(x, np.float64), np.asarray(kernel, np.float64)
    output_shape, triples = _list_index_triples(
        x.shape[1:-1], kernel.shape[1:-2], strides, padding, input_dilation, kernel_dilation
    )
    y = np.zeros((len(x), *output_shape, kernel.shape[-1]))
    dy = rng.integers(-4, 5, y.shape) / 4  # Exact in bfloat16.
    dx, dkernel = np.zeros_like(x), np.zeros_like(kernel)
    group_channels, group_features = kernel.shape[-2], kernel.shape[-1] // groups
    for sample, group in np.ndindex(len(x), groups):
        kernel_index = sample % len(kernel)
        channels = slice(group * group_channels, (group + 1) * group_channels)
        features = slice(group * group_features, (group + 1) * group_features)
        for position, tap, source in triples:
            pixel, weights = x[sample, *source, channels], kernel[kernel_index, *tap, :, features]
            cotangent = dy[sample, *position, features]
            y[sample, *position, features] += pixel @ weights
            dx[sample, *source, channels] += weights @ cotangent
            dkernel[kernel_index, *tap, :, features] += np.outer(pixel, cotangent)
    return y, dy, dx, dkernel


def manifold_features(layers, z):
    """Returns the scaled activations of a manifold's last hidden layer for the side vectors `z`."""
    hidden = np.asarray(z, np.float64)
    for index in range(len(layers)):
        layer = layers[f"layer_{index}"]
        kernel, bias = np.asarray(layer["kernel"], np.float64), np.asarray(layer["bias"])
        hidden = np.tanh(hidden @ kernel + bias)
    return hidden / np.sqrt(hidden.shape[-1])
