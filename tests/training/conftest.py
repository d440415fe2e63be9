import pytest

from acnn_jax import experiments


@pytest.fixture(scope="session")
def finished(toy, tmp_path_factory):
    return experiments.train(toy, tmp_path_factory.mktemp("toy") / "run")
