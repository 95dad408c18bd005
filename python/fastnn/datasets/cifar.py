"""Reads CIFAR-10's binary files: records of one label byte, then the red, green and blue planes of 32x32."""

import gzip
import tarfile
import zlib
from pathlib import Path, PurePosixPath

import numpy as np

from .idx import Split

ARCHIVE_NAME = "cifar-10-binary.tar.gz"
_FILE_NAMES = (*(f"data_batch_{number}.bin" for number in range(1, 6)), "test_batch.bin")
_RECORD_BYTES = 1 + 3 * 32 * 32
_MAX_FILE_BYTES = 10_000 * _RECORD_BYTES


def read_cifar(root: Path) -> tuple[Split, Split]:
    """Return the training and test splits. `root` is the archive, or a directory with it or its files."""
    directory = next(
        (
            candidate
            for candidate in (root, root / "cifar-10-batches-bin")
            if (candidate / _FILE_NAMES[0]).is_file()
        ),
        None,
    )
    if directory is not None:
        files = {name: (directory / name).read_bytes() for name in _FILE_NAMES}
    elif (archive := root if root.is_file() else root / ARCHIVE_NAME).is_file():
        files = _read_archive(archive)
    else:
        raise FileNotFoundError(
            f"root={str(root)!r} contains neither {ARCHIVE_NAME} nor its files, such as {_FILE_NAMES[0]}. "
            "The Python version of CIFAR-10 is not supported, since it is pickled"
        )
    training, test = ({name: files[name] for name in names} for names in (_FILE_NAMES[:-1], _FILE_NAMES[-1:]))
    return _parse_split(root, training), _parse_split(root, test)


def _read_archive(archive: Path) -> dict[str, bytes]:
    files = {}
    try:
        with gzip.open(archive) as stream, tarfile.open(fileobj=stream, mode="r:") as tar:
            for member in tar:
                name = PurePosixPath(member.name).name
                if (
                    name in _FILE_NAMES
                    and member.isfile()
                    and member.size <= _MAX_FILE_BYTES
                    and (file := tar.extractfile(member))
                ):
                    files[name] = file.read()
            while stream.read(2**20):  # gzip verifies its checksum at the end of the stream
                pass
    except (tarfile.TarError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{archive} is truncated or corrupt: {error}") from error
    if missing_names := [name for name in _FILE_NAMES if name not in files]:
        raise ValueError(f"{archive} lacks {missing_names}: expected the binary version of CIFAR-10")
    return files


def _parse_split(root: Path, files: dict[str, bytes]) -> Split:
    for name, content in files.items():
        if not content or len(content) % _RECORD_BYTES or max(content[::_RECORD_BYTES]) > 9:
            raise ValueError(
                f"{name} in {root} is truncated or corrupt: it has {len(content)} bytes, expected records of "
                f"{_RECORD_BYTES} bytes that each start with a label below 10"
            )
    records = np.frombuffer(b"".join(files.values()), np.uint8).reshape(-1, _RECORD_BYTES)
    planes = records[:, 1:].reshape(-1, 3, 32, 32)
    return np.stack([planes[:, channel] for channel in range(3)], axis=-1), records[:, 0].astype(np.int64)
