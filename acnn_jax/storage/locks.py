"""The lock that admits one writer to a run directory: a file lock, or in a bucket a lease."""

import contextlib
import logging
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import filelock
from etils import epath

from ..errors import UsageError
from ..paths import AnyPath

if TYPE_CHECKING:
    from tensorstore import KvStore

LEASE_TIMEOUT_SECONDS = 60.0
_RENEWALS_PER_TIMEOUT = 12
_LOCK_NAME = ".lock"
_log = logging.getLogger(__name__)


class DirectoryLock(Protocol):
    def hold(self) -> contextlib.AbstractContextManager[None]:
        """Holds the lock, or raises `UsageError` if a live process does."""

    def verify(self) -> None:
        """Raises `UsageError` if the lock was lost. The holder calls it before it writes."""


def create_lock(directory: AnyPath) -> DirectoryLock:
    return FileLock(directory) if isinstance(directory, Path) else Lease(directory)


class FileLock:
    """A lock that the operating system releases when its holder dies."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    @contextlib.contextmanager
    def hold(self) -> Iterator[None]:
        self._directory.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self._directory / _LOCK_NAME)
        try:
            acquired_lock = lock.acquire(blocking=False)
        except filelock.Timeout:
            raise _create_contention_error(self._directory) from None
        with acquired_lock:
            yield

    def verify(self) -> None:
        """A file lock cannot be lost."""


class Lease:
    """A lock object that holds its owner's token, and that the owner rewrites periodically.

    Every write is conditional on the object's generation, so only one of several contenders wins.
    A contender takes over a generation that it has watched for `LEASE_TIMEOUT_SECONDS`, so no two
    hosts' clocks need to agree.
    """

    def __init__(self, directory: epath.Path) -> None:
        import tensorstore  # It is slow to import, and unlike epath it has conditional writes.

        bucket, _, prefix = str(directory / _LOCK_NAME).removeprefix("gs://").partition("/")
        self._directory, self._key, self._token = directory, prefix, uuid.uuid4().hex.encode()
        with self._translate_errors():
            self._store = tensorstore.KvStore.open({"driver": "gcs", "bucket": bucket}).result()
        self._renewal_interval = LEASE_TIMEOUT_SECONDS / _RENEWALS_PER_TIMEOUT
        self._renewal_time, self._mutex = 0.0, threading.Lock()

    @contextlib.contextmanager
    def hold(self) -> Iterator[None]:
        self._acquire()
        released = threading.Event()
        heartbeat = threading.Thread(target=self._renew_until, args=[released], daemon=True)
        heartbeat.start()
        try:
            yield
        finally:
            released.set()
            heartbeat.join()
            with contextlib.suppress(UsageError):  # A lease that is not deleted expires.
                if (current := self._read()).value == self._token:
                    self._replace(current, None)

    def verify(self) -> None:
        """Also renews the lease if that is due, so that it outlasts the caller's write."""
        with self._mutex:
            current = self._read()
            # The wall clock, because the monotonic one stops while a VM is suspended.
            is_due = abs(time.time() - self._renewal_time) >= self._renewal_interval
            if current.value == self._token and is_due:
                current = self._replace(current, self._token)
            if current.value != self._token:
                raise UsageError(f"Another process has taken over {self._directory}.")

    def _acquire(self) -> None:
        observed = current = self._read()
        if observed.value:
            message = "%s is locked. Waiting up to %g s for the lock to expire."
            _log.info(message, self._directory, LEASE_TIMEOUT_SECONDS)
            deadline = time.monotonic() + LEASE_TIMEOUT_SECONDS
            while current.stamp.generation == observed.stamp.generation:
                if time.monotonic() >= deadline:
                    break
                time.sleep(self._renewal_interval / 4)
                current = self._read()
        # If the owner has renewed the observed generation, this write has no effect.
        owner = self._replace(observed if current.value else current, self._token).value
        if not owner:
            raise UsageError(f"Cannot write to {self._directory}. Check that its bucket exists.")
        if owner != self._token:
            raise _create_contention_error(self._directory)

    def _renew_until(self, released: threading.Event) -> None:
        while not released.wait(self._renewal_interval):
            with contextlib.suppress(UsageError):  # The writer's own `verify` reports it.
                self.verify()

    def _read(self) -> KvStore.ReadResult:
        with self._translate_errors():
            return self._store.read(self._key).result()

    def _replace(self, expected: KvStore.ReadResult, value: bytes | None) -> KvStore.ReadResult:
        """Writes `value`, or deletes for None, if the object is `expected`. Returns the object."""
        start_time = time.time()
        with self._translate_errors():
            self._store.write(self._key, value, if_equal=expected.stamp.generation).result()
        self._renewal_time = start_time
        return self._read()  # A retried write can report a conflict with its own first attempt.

    @contextlib.contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:  # TensorStore's only error type. Source locations follow " [".
            cause = str(error).partition(" [")[0]
            raise UsageError(f"Cannot lock {self._directory}: {cause}") from None


def _create_contention_error(directory: AnyPath) -> UsageError:
    return UsageError(f"Another process is training in {directory}.")
