"""Exclusive access to an output directory. Two concurrent runs would resume from each other's checkpoints."""

import os
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

from filelock import FileLock, Timeout

from kgc_ray.errors import SettingsError, StorageError
from kgc_ray.pipeline.output_guard import check_outside_models
from kgc_ray.progress import log
from kgc_ray.storage import Directory
from kgc_ray.storage.local_files import translate_disk_full

_HEARTBEAT_INTERVAL_SECONDS = 5.0  # between two writes of a lease's heartbeat file
_MAX_MISSED_HEARTBEATS = 4  # intervals without a heartbeat, after which a lease can be taken over
_LOCK_SUFFIX = ".kgc-lock"


@contextmanager
def lock_output_directory(output: Directory) -> Iterator[None]:
    """Make the caller the only writer of `output`, after checking that `output` is writable and inside no model.

    A killed run's lock ends with its process, and its lease expires. If a stalled run's lease is taken over, writes
    through `output` and the directories derived from it raise `StorageError`, in any process.
    """
    if output.is_local and output.path == "/":
        raise SettingsError("--out cannot be the root directory /. Choose a directory below it.")
    check_outside_models(output, may_be_model=True)
    with ExitStack() as stack:
        try:
            with translate_disk_full(output):
                hold_lock = _hold_file_lock if output.is_local else _hold_lease
                stack.enter_context(hold_lock(output, output.get_sibling(_LOCK_SUFFIX)))
                _check_writable(output)
        except OSError as error:
            raise StorageError(
                f"Cannot write to {output} ({error.strerror or error}). Make it writable, or choose another --out."
            ) from None
        yield


def _check_writable(output: Directory) -> None:
    if output.is_local and not os.path.isdir(output.path):  # creating the lock file has tested the parent
        output.list_files()  # raises if `output` is a file
        return
    with output.create_marker():
        pass


@contextmanager
def _hold_file_lock(output: Directory, lock: Directory) -> Iterator[None]:
    """Hold an operating system lock on the file at `lock.path` for the block."""
    file_lock = FileLock(lock.path)
    try:
        file_lock.acquire(blocking=False)
    except Timeout:
        raise _create_in_use_error(output) from None
    try:
        yield
    finally:
        with suppress(OSError):
            os.unlink(lock.path)
        file_lock.release()


@dataclass
class _Lease:
    """Held while its token file exists. The holder writes that file once; a run that takes over deletes it."""

    directory: Directory
    token_name: str
    output_address: str
    is_released: bool = False  # set in the holder's process alone, so that a worker that outlives its run stops

    def check_held(self) -> None:
        """Raise `StorageError` if another run has taken over this lease."""
        if not (self.is_released or self.directory.has_file(self.token_name)):
            raise StorageError(
                f"This run lost its lease on {self.output_address}: it stalled, and another run took over. It has "
                "stopped writing. Wait for the other run, or choose another --out."
            )


@contextmanager
def _hold_lease(output: Directory, leases: Directory) -> Iterator[None]:
    """Hold a lease on `output` for the block, as files in `leases`, because an object store has no locks.

    Each run rewrites its heartbeat file periodically. If another run's heartbeat changes, this one raises; otherwise
    it deletes that run's lease.
    """
    heartbeat_name = uuid.uuid4().hex
    stop_event = threading.Event()
    outer_checks = output.lease_checks
    leases.lease_checks = ()
    lease = _Lease(leases, f"{heartbeat_name}.token", str(output))

    def read_other_leases() -> dict[str, bytes]:
        contents = {}
        for name in set(leases.list_files()) - {heartbeat_name, lease.token_name}:
            with suppress(FileNotFoundError):
                contents[name] = leases.read_bytes(name)
        return contents

    def send_heartbeats() -> None:
        while not stop_event.wait(_HEARTBEAT_INTERVAL_SECONDS):
            with suppress(OSError):
                if not leases.has_file(lease.token_name):
                    return
                leases.write_bytes(heartbeat_name, uuid.uuid4().bytes)

    leases.write_bytes(lease.token_name, b"")
    heartbeat_thread = threading.Thread(target=send_heartbeats, daemon=True)
    heartbeat_thread.start()
    try:
        if other_leases := read_other_leases():
            log.info(f"Checking whether another run is still writing to {output}.")
            time.sleep(_MAX_MISSED_HEARTBEATS * _HEARTBEAT_INTERVAL_SECONDS)
            if not read_other_leases().items() <= other_leases.items():
                raise _create_in_use_error(output)
            for name in other_leases:
                lease.check_held()
                leases.delete_file(name)
        output.lease_checks = (*outer_checks, lease.check_held)
        yield
    finally:
        output.lease_checks = outer_checks
        stop_event.set()
        heartbeat_thread.join()
        leases.delete_file(heartbeat_name)
        leases.delete_file(lease.token_name)
    lease.is_released = True


def _create_in_use_error(output: Directory) -> SettingsError:
    return SettingsError(f"Another run is writing to {output}. Wait for it, or choose another --out.")
