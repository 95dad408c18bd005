"""Reads IDX, the file format of MNIST and Fashion-MNIST.

A file consists of two zero bytes, a type code, the number of axes, one big-endian 32-bit size per axis, and
the values in row-major order. A data set has four files: images and labels, for training and test.
"""

import gzip
import io
import math
import struct
import zlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

type Split = tuple[NDArray[np.uint8], NDArray[np.int64]]

_GZIP_MAGIC = b"\x1f\x8b"
_UNSIGNED_BYTE = 0x08
# Reading in chunks bounds memory by the file's actual size, whatever shape its header declares.
_CHUNK_BYTES = 1 << 20


def read_idx_directory(directory: Path, image_shape: tuple[int, int]) -> tuple[Split, Split]:
    """Return the training and the test split of the data set in `directory`."""
    if not directory.is_dir():
        raise FileNotFoundError(
            f"root={str(directory)!r} is not a directory, expected a directory with four IDX files"
        )
    return _read_split(directory, "train", image_shape), _read_split(directory, "t10k", image_shape)


def read_idx(path: Path, item_shape: tuple[int, ...]) -> NDArray[np.uint8]:
    """Return the writable `(N, *item_shape)` array in an IDX file, gzipped or not."""
    with path.open("rb") as file:
        is_compressed = file.read(len(_GZIP_MAGIC)) == _GZIP_MAGIC
        file.seek(0)
        try:
            return _parse_idx(gzip.GzipFile(fileobj=file) if is_compressed else file, item_shape)
        except EOFError as error:
            raise ValueError(f"{path}: truncated: the gzip stream ends early") from error
        except (gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"{path}: corrupt gzip data ({error})") from error
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None


def _read_split(directory: Path, prefix: str, image_shape: tuple[int, int]) -> Split:
    images_path = _find_file(directory, f"{prefix}-images", "idx3-ubyte")
    labels_path = _find_file(directory, f"{prefix}-labels", "idx1-ubyte")
    images = read_idx(images_path, image_shape)
    labels = read_idx(labels_path, ())
    if len(images) != len(labels):
        raise ValueError(
            f"{images_path} has {len(images)} images, but {labels_path} has {len(labels)} labels: expected "
            "one label per image"
        )
    return images.reshape(*images.shape, 1), labels.astype(np.int64)


def _find_file(directory: Path, stem: str, extension: str) -> Path:
    # The name stored inside MNIST's archives has a dot, and some extraction tools use that name.
    names = [f"{stem}{separator}{extension}{suffix}" for separator in "-." for suffix in ("", ".gz")]
    for name in names:
        if (directory / name).is_file():
            return directory / name
    raise FileNotFoundError(f"{directory} lacks the {stem} file, expected one of {', '.join(names)}")


def _parse_idx(stream: io.BufferedIOBase, item_shape: tuple[int, ...]) -> NDArray[np.uint8]:
    axis_count = 1 + len(item_shape)
    expected = bytes([0, 0, _UNSIGNED_BYTE, axis_count])
    magic = _read_exact_bytes(stream, len(expected), "the magic number")
    if magic != expected:
        raise ValueError(
            f"wrong magic number 0x{magic.hex()}, expected 0x{expected.hex()} for an IDX file of "
            f"{axis_count}-D unsigned bytes"
        )
    shape = struct.unpack(f">{axis_count}I", _read_exact_bytes(stream, 4 * axis_count, "the header's shape"))
    if shape[1:] != item_shape:
        raise ValueError(f"the header has the item shape {shape[1:]}, expected {item_shape}")
    values = _read_exact_bytes(stream, math.prod(shape), f"an array of shape {shape}")
    # Reading to the end is also what makes gzip verify its checksum.
    if stream.read(1):
        raise ValueError(f"trailing bytes after an array of shape {shape}, expected the end of the file")
    return np.frombuffer(values, np.uint8).reshape(shape)


def _read_exact_bytes(stream: io.BufferedIOBase, byte_count: int, description: str) -> bytearray:
    content = bytearray()
    while len(content) < byte_count:
        chunk = stream.read(min(byte_count - len(content), _CHUNK_BYTES))
        if not chunk:
            raise ValueError(
                f"truncated: expected {byte_count:,} bytes for {description}, got {len(content):,}"
            )
        content += chunk
    return content
