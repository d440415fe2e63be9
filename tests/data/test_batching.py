import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from acnn_jax import ArraySource, SideEncoding
from acnn_jax.data.batching import iterate_training_batches

ENCODING = SideEncoding.fit({"z": [0, 4]})


def read_batches(sample_count, batch_size, seed, steps):
    source = ArraySource({"image": np.arange(sample_count), "side": np.full((sample_count, 1), 4)})
    return [
        batch["image"]
        for batch in iterate_training_batches(source, ENCODING, batch_size, seed, steps)
    ]


@settings(max_examples=25)
@given(
    sample_count=st.integers(1, 20), batch_size=st.integers(1, 30), start_step=st.integers(0, 12)
)
def test_epoch_contains_each_sample_once_and_resumes_from_any_step(
    sample_count, batch_size, start_step
):
    batches = read_batches(sample_count, batch_size, 0, range(12))
    samples = np.concatenate(batches)
    epochs = samples[: len(samples) // sample_count * sample_count].reshape(-1, sample_count)
    assert (np.sort(epochs) == np.arange(sample_count)).all()
    np.testing.assert_array_equal(
        read_batches(sample_count, batch_size, 0, range(start_step, 12)), batches[start_step:] or []
    )


def test_sample_order_depends_on_seed_and_epoch():
    orders = [tuple(order) for seed in (0, 1) for order in read_batches(20, 20, seed, range(2))]
    assert len(set(orders)) == 4
