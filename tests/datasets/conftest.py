import gzip
import struct

import numpy as np
import pytest


@pytest.fixture(scope="session")
def encode_idx():
    """A function that encodes a uint8 array as the bytes of an IDX file."""

    def encode_idx(array):
        header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
        return header + array.tobytes()

    return encode_idx


@pytest.fixture
def arrays():
    """A small data set with MNIST's file names and image size."""
    generator = np.random.default_rng(0)
    return {
        "train-images-idx3-ubyte.gz": generator.integers(256, size=(5, 28, 28), dtype=np.uint8),
        "train-labels-idx1-ubyte.gz": generator.integers(10, size=5, dtype=np.uint8),
        "t10k-images-idx3-ubyte.gz": generator.integers(256, size=(3, 28, 28), dtype=np.uint8),
        "t10k-labels-idx1-ubyte.gz": generator.integers(10, size=3, dtype=np.uint8),
    }


@pytest.fixture
def idx_directory(tmp_path, arrays, encode_idx):
    """A directory with `arrays` as gzipped IDX files."""
    directory = tmp_path / "data"
    directory.mkdir()
    for name, array in arrays.items():
        (directory / name).write_bytes(gzip.compress(encode_idx(array)))
    return directory


@pytest.fixture
def assert_loaded(arrays):
    """A function that asserts that a loader's result equals `arrays`, in the documented shapes and dtypes."""

    def assert_loaded(result):
        (x, y), (x_test, y_test) = result
        for actual, stored_array in zip((x, y, x_test, y_test), arrays.values(), strict=True):
            expected = stored_array.astype(np.int64) if stored_array.ndim == 1 else stored_array[..., None]
            np.testing.assert_array_equal(actual, expected, strict=True)
            assert actual.flags.writeable

    return assert_loaded
