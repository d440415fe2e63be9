"""A URL is never mistaken for a local directory. No test here opens a connection."""

from pathlib import Path

import pytest

from acnn_jax import UsageError, experiments
from acnn_jax.paths import parse_path

BUCKET_ARGUMENTS = {
    "train": lambda url, toy: experiments.train(toy, url),
    "resume": lambda url, toy: experiments.train(None, url),
    "init_from": lambda url, toy: experiments.train(toy, "run", {"init_from": url}),
    "source": lambda url, toy: experiments.train(toy, "run", {"data.source": url}),
    "compare": lambda url, toy: experiments.compare("digits", url),
    "reproduce": lambda url, toy: experiments.reproduce("table5", "", url),
    "model": lambda url, toy: experiments.load_model(url),
    "data": lambda url, toy: experiments.evaluate("digits", url),
    "report": lambda url, toy: experiments.report(url, "page.html"),
}
LOCAL_ARGUMENTS = {
    "config": lambda url: experiments.load_config(f"{url}.py"),
    "inputs": lambda url: experiments.predict("digits", [url], "out"),
    "predict": lambda url: experiments.predict("digits", ["image.png"], url),
    "export": lambda url: experiments.export("digits", url),
    "report": lambda url: experiments.report("digits", url),
}


@pytest.fixture(autouse=True)
def check_nothing_is_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", BUCKET_ARGUMENTS)
def test_unsupported_scheme_is_refused(name, toy):
    with pytest.raises(UsageError, match=r"gs://BUCKET/PATH.*got other://bucket/x"):
        BUCKET_ARGUMENTS[name]("other://bucket/x", toy)


@pytest.mark.parametrize("name", LOCAL_ARGUMENTS)
def test_local_argument_refuses_url(name):
    with pytest.raises(UsageError, match="must be a local path, got the URL other://bucket/x"):
        LOCAL_ARGUMENTS[name]("other://bucket/x")


@pytest.mark.parametrize(
    "url", ["s3://b/x", "GS://bucket/x", "gs://", "gs://bucket/a#1", Path("gs://bucket/x")]
)
def test_malformed_url_is_refused(url):
    with pytest.raises(UsageError, match="workdir must be"):
        parse_path(url, "workdir")


@pytest.mark.parametrize("path", ["C:/runs", "runs/12:30", "tfds:voc/2007", "/gs/run", "./gs:/x"])
def test_local_path_with_colon_stays_local(path):
    assert parse_path(path, "workdir") == Path(path)
