"""Writes files so that no failure leaves half of one."""

import os
import shutil
import stat
from contextlib import suppress
from pathlib import Path


def write_atomically(path: Path, contents: bytes) -> None:
    """Whatever happens, `path` holds either what it held or all of `contents`.

    A file keeps its owner, mode and extended attributes. A pipe or device is written to, and not replaced.
    """
    path = path.expanduser()
    status = path.stat() if path.exists() else None
    if status is not None and not stat.S_ISREG(status.st_mode):
        path.write_bytes(contents)
        return
    path = path.resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot save to {path}: the folder {path.parent} does not exist")
    if status is not None and not os.access(path, os.W_OK):
        raise PermissionError(f"cannot save to {path}: the file is read-only")
    temporary = path.with_name(f".{path.name[:50]}.{os.urandom(4).hex()}.partial")
    try:
        with temporary.open("xb") as file:
            if status is not None:
                # Only root may give a file away, and others only to a group of their own.
                for owner in ((-1, status.st_gid), (status.st_uid, -1)):
                    with suppress(OSError):
                        os.fchown(file.fileno(), *owner)
                shutil.copystat(path, temporary)
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
