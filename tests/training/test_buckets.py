"""Runs, models and data at gs:// URLs. The store is a fake on loopback, never a real bucket."""

import concurrent.futures
import dataclasses
import os
import signal
import subprocess
import sys
import threading
import time
import uuid
from pathlib import Path

import chex
import fsspec.config
import pytest
from acnn_jax.experiments import bundled
from acnn_jax.experiments.studies import reproduction
from etils import epath
from fake_gcs import BUCKET, FakeGcsServer

from acnn_jax import UsageError, experiments
from acnn_jax.storage import locks
from acnn_jax.storage.metric_writer import MetricWriter
from acnn_jax.storage.mirror import localize_source
from acnn_jax.storage.run_directory import RunDirectory


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """The environment is never restored, because the client libraries outlive this fixture."""
    server = FakeGcsServer()
    threading.Thread(target=server.serve_forever, daemon=True).start()
    os.environ.update(server.get_environment(tmp_path_factory.mktemp("gcloud")))
    fsspec.config.set_conf_env(fsspec.config.conf)
    import gcsfs

    assert gcsfs.GCSFileSystem is gcsfs.core.GCSFileSystem  # The subclass uses gRPC.
    return server


@dataclasses.dataclass
class Prefix:
    """One test's directory of the bucket, accessed without any client library."""

    server: FakeGcsServer
    name: str

    @property
    def url(self):
        return f"gs://{BUCKET}/{self.name}"

    def read_objects(self):
        return self.server.read_objects(f"{self.name}/")

    def put_object(self, name, content):
        self.server.put_object(f"{self.name}/{name}", content)

    def delete_object(self, name):
        del self.server.objects[f"{self.name}/{name}"]

    def upload_directory(self, directory, name=""):
        for path in filter(Path.is_file, directory.rglob("*")):
            self.put_object(Path(name, path.relative_to(directory)).as_posix(), path.read_bytes())


@pytest.fixture
def prefix(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(server, "is_allowed", lambda method, name: True)
    monkeypatch.setattr(locks, "LEASE_TIMEOUT_SECONDS", 1.5)
    return Prefix(server, uuid.uuid4().hex)


def read_curves(run):
    return [{**row, "seconds": 0} for row in run.read_metrics()]


@pytest.mark.slow
def test_run_in_bucket_equals_local_run(toy, finished, prefix, tmp_path):
    model = experiments.train(toy, prefix.url)
    objects = prefix.read_objects()
    assert objects["weights.safetensors"] == finished.run.weights_file.read_bytes()
    assert read_curves(model.run) == read_curves(finished.run)
    (events,) = (content for name, content in objects.items() if name.startswith("tensorboard/"))
    assert events.count(b"train/loss") == len(read_curves(model.run))
    assert ".lock" not in objects
    assert not list(tmp_path.iterdir())
    with pytest.raises(UsageError, match="steps was 60 and is now 70"):
        experiments.train(toy, prefix.url, {"steps": 70})


def test_model_and_init_from_are_read_from_bucket(toy, finished, prefix):
    with pytest.raises(UsageError, match="neither a run directory"):
        experiments.load_model(prefix.url, toy)
    prefix.upload_directory(finished.run.path)
    chex.assert_trees_all_equal(
        experiments.load_model(prefix.url, toy).variables, finished.variables
    )
    overrides = {"init_from": prefix.url, "steps": 1, "optimizer.learning_rate": 0.0}
    child = experiments.train(toy, "child", overrides)
    chex.assert_trees_all_equal(child.variables["params"], finished.variables["params"])


def test_reopened_run_sees_writes_of_other_processes(prefix):
    prefix.put_object("notes.txt", b"")
    assert len(list(epath.Path(prefix.url).iterdir())) == 1  # Fills gcsfs' cache of listings.
    prefix.upload_directory(bundled.DIRECTORY / "digits")
    assert experiments.load_model(prefix.url).estimator is not None


def test_uncommitted_checkpoint_is_not_progress(finished, prefix):
    prefix.upload_directory(finished.run.path / "checkpoints/latest/60", "checkpoints/latest/60")
    run = RunDirectory(epath.Path(prefix.url))
    assert run.has_progress()
    prefix.delete_object("checkpoints/latest/60/commit_success.txt")
    assert not run.exists()
    assert not run.has_progress()


@pytest.mark.slow
def test_resume_after_sigkill_during_commit(toy, finished, prefix):
    def kill_at_commit(method, name):
        if method == "POST" and name.endswith("latest/40/commit_success.txt"):
            process.kill()
            return False
        return True

    prefix.server.is_allowed = kill_at_commit
    command = [sys.executable, "-m", "acnn_jax.experiments.cli", "train", f"--config={toy}"]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "4"}
    process = subprocess.Popen([*command, f"--workdir={prefix.url}"], env=environment)
    assert process.wait() == -signal.SIGKILL
    prefix.server.is_allowed = lambda method, name: True
    assert {".lock", "checkpoints/latest/40/default/_METADATA"} <= prefix.read_objects().keys()

    assert experiments.load_model(prefix.url, toy).variables  # The best weights so far.
    model = experiments.train(toy, prefix.url)
    assert prefix.read_objects()["weights.safetensors"] == finished.run.weights_file.read_bytes()
    assert read_curves(model.run) == read_curves(finished.run)
    assert not any("damaged" in name for name in prefix.read_objects())


@pytest.mark.slow
def test_damaged_checkpoint_falls_back_to_previous(toy, finished, prefix, caplog):
    prefix.upload_directory(finished.run.path)
    prefix.delete_object("weights.safetensors")
    prefix.put_object("checkpoints/latest/60/default/_METADATA", b"damaged")
    model = experiments.train(toy, prefix.url)
    assert "Falling back to step 40" in caplog.text
    assert prefix.read_objects()["checkpoints/damaged/latest-60-0/default/_METADATA"] == b"damaged"
    chex.assert_trees_all_equal(model.variables, finished.variables)


def test_live_lease_outlasts_timeout_and_rejects_contender(prefix):
    directory = epath.Path(prefix.url)
    with (holder := locks.Lease(directory)).hold():
        time.sleep(locks.LEASE_TIMEOUT_SECONDS)
        with pytest.raises(UsageError, match="Another process"), locks.Lease(directory).hold():
            pass
        holder.verify()
    assert not prefix.read_objects()


def test_one_contender_takes_over_expired_lease(prefix):
    prefix.put_object(".lock", b"preempted")
    barrier, start_time = threading.Barrier(4, timeout=60), time.monotonic()

    def contend(_):
        try:
            with locks.Lease(epath.Path(prefix.url)).hold():
                assert time.monotonic() - start_time >= locks.LEASE_TIMEOUT_SECONDS
                barrier.wait()
                return True
        except UsageError:
            barrier.wait()
            return False

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(contend, range(4))) == 1


def test_writer_that_lost_lease_writes_nothing_more(toy, prefix, monkeypatch):
    write, snapshot = MetricWriter.write, {}

    def write_then_lose_lease(self, row):
        write(self, row)
        if not snapshot:
            prefix.put_object(".lock", b"successor")
            snapshot.update(prefix.read_objects())

    monkeypatch.setattr(MetricWriter, "write", write_then_lose_lease)
    with pytest.raises(UsageError, match="has taken over"):
        experiments.train(toy, prefix.url)
    assert prefix.read_objects() == snapshot


def test_inaccessible_bucket_raises_usage_error(toy, prefix):
    with pytest.raises(UsageError, match="gs://absent/run"):
        experiments.train(toy, "gs://absent/run")
    prefix.server.is_allowed = lambda method, name: method == "GET"
    with pytest.raises(UsageError, match=r"Cannot lock .*PERMISSION_DENIED"):
        experiments.train(toy, prefix.url)


def test_mirror_follows_bucket_and_downloads_only_changes(prefix):
    def read_mirror():
        directory = Path(localize_source(f"{prefix.url}/metadata.csv")).parent
        paths = filter(Path.is_file, directory.rglob("*"))
        return directory, {p.relative_to(directory).as_posix(): p.read_bytes() for p in paths}

    expected = {"metadata.csv": b"old", "a/é #1?[0].png": b"1", "b/2.png": b"2", "empty": b""}
    for name, content in (expected | {"placeholder/": b"", "../outside": b"x"}).items():
        prefix.put_object(name, content)
    directory, files = read_mirror()
    assert files == expected
    assert not (directory.parent / "outside").exists()

    os.utime(directory / "a/é #1?[0].png", (0, 0))  # Some file systems round these times.
    prefix.put_object("metadata.csv", b"new")
    prefix.delete_object("b/2.png")
    del expected["b/2.png"]
    prefix.server.is_allowed = lambda method, name: not name.endswith(".png")
    assert read_mirror()[1] == expected | {"metadata.csv": b"new"}
    assert not (directory / "b").exists()
    with pytest.raises(UsageError, match="absent does not exist"):
        localize_source(f"{prefix.url}/absent")


@pytest.mark.slow
def test_study_with_data_in_bucket_is_reported(prefix, bars, tmp_path):
    prefix.upload_directory(bars, "bars")
    overrides = {"steps": 1, "batch_size": 4}
    tables = reproduction.load_tables()
    table = dataclasses.replace(tables["table5"], rows=tables["table5"].rows[:1])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reproduction, "load_tables", lambda: {"table5": table})
        result = experiments.reproduce("table5", f"{prefix.url}/bars", prefix.url, 1, overrides)
    assert {"table5.json", "table5.md"} <= prefix.read_objects().keys()
    assert result["rows"][0]["label"] in experiments.report(prefix.url, "page.html").read_text()
    assert [path.name for path in tmp_path.iterdir()] == ["page.html"]
