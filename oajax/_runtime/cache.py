"""Compiled kernels on disk, named by their content."""

import hashlib
import os
import pathlib
import uuid
import warnings

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def directory() -> pathlib.Path:
    if chosen := os.environ.get("OAJAX_CACHE_DIR"):
        return pathlib.Path(chosen).expanduser()
    return pathlib.Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "oajax"


def entries() -> list[pathlib.Path]:
    return sorted(directory().glob("*.kernel"))


def read(key: str) -> bytes | None:
    """None if the entry is missing, cut or corrupt."""
    try:
        stored = (directory() / f"{key}.kernel").read_bytes()
    except OSError:
        return None
    checksum, payload = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    return payload if checksum == _checksum(key, payload) else None


def write(key: str, payload: bytes) -> None:
    """Publishes by rename, so that another process sees the whole entry or none."""
    draft = directory() / f"{uuid.uuid4().hex}.partial"
    try:
        draft.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(_checksum(key, payload) + payload)
            draft.replace(draft.with_name(f"{key}.kernel"))
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        warnings.warn(
            f"oajax cannot keep compiled kernels in {draft.parent} ({error.strerror}), so every process "
            "will compile them again. Set OAJAX_CACHE_DIR to a writable folder.",
            stacklevel=1,
        )


def _checksum(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()
