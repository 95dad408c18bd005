import gzip
import struct
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_strategies

from fastnn.datasets.idx import read_idx

HEADER = struct.pack(">4I", 0x803, 4, 2, 3)
UNCOMPRESSED = HEADER + bytes(range(24))
COMPRESSED = gzip.compress(UNCOMPRESSED, mtime=0)

fuzz_settings = settings(derandomize=True, database=None, deadline=None)
parametrize_compression = pytest.mark.parametrize("compress", [bytes, gzip.compress], ids=["plain", "gzip"])


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("idx") / "images"


def assert_rejected(path, content, message):
    path.write_bytes(content)
    with pytest.raises(ValueError, match=message) as error_info:
        read_idx(path, (2, 3))
    assert str(path) in str(error_info.value)


@parametrize_compression
@fuzz_settings
@given(array=numpy_strategies.arrays(np.uint8, numpy_strategies.array_shapes(min_side=0)))
def test_any_array_round_trips(path, encode_idx, compress, array):
    path.write_bytes(compress(encode_idx(array)))
    np.testing.assert_array_equal(read_idx(path, array.shape[1:]), array, strict=True)


@parametrize_compression
def test_multi_megabyte_file_round_trips(path, encode_idx, compress):
    array = np.resize(np.arange(251, dtype=np.uint8), (3000, 28, 28))
    path.write_bytes(compress(encode_idx(array)))
    np.testing.assert_array_equal(read_idx(path, (28, 28)), array)


@pytest.mark.parametrize("content", [UNCOMPRESSED, COMPRESSED], ids=["plain", "gzip"])
def test_truncation_at_any_offset_is_reported(path, content):
    for length in range(len(content)):
        assert_rejected(path, content[:length], "truncated")


@parametrize_compression
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (UNCOMPRESSED[:-1], r"truncated: expected 24 bytes .*\(4, 2, 3\), got 23"),
        (UNCOMPRESSED + b"\0", "trailing bytes"),
        (b"<!DOCTYPE html>", "wrong magic number 0x3c21444f"),
        (struct.pack(">2I", 0x801, 0), "wrong magic number 0x00000801.*0x00000803"),
        (struct.pack(">4I", 0xD03, 0, 2, 3), "wrong magic number 0x00000d03"),
        (struct.pack(">4I", 0x803, 0, 3, 2), r"shape \(3, 2\), expected \(2, 3\)"),
    ],
    ids=["short", "long", "web page", "labels", "floats", "other image size"],
)
def test_invalid_content_error_names_the_cause(path, compress, content, message):
    assert_rejected(path, compress(content), message)


@pytest.mark.parametrize(
    "content",
    [
        COMPRESSED[:10] + b"\xff" + COMPRESSED[11:],
        COMPRESSED[:-8] + bytes(4) + COMPRESSED[-4:],
        COMPRESSED + b"more",
    ],
    ids=["block type", "checksum", "bytes after the stream"],
)
def test_corrupt_gzip_is_reported(path, content):
    assert_rejected(path, content, "corrupt gzip")


@parametrize_compression
@pytest.mark.parametrize(
    ("shape", "message"),
    [((2**28, 2, 3), "truncated"), ((2**32 - 1, 2, 3), "truncated"), ((2**32 - 1,) * 3, "shape")],
)
def test_oversized_header_shape_is_rejected_without_allocating(path, compress, shape, message):
    content = compress(struct.pack(">4I", 0x803, *shape) + bytes(100))
    tracemalloc.start()
    try:
        assert_rejected(path, content, message)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 8 << 20


@pytest.mark.parametrize("original", [UNCOMPRESSED, COMPRESSED], ids=["plain", "gzip"])
@settings(fuzz_settings, max_examples=300)
@given(
    start=st.integers(0, len(COMPRESSED)),
    removed_count=st.integers(0, 4),
    inserted_bytes=st.binary(max_size=4),
)
def test_mutated_file_is_rejected_or_decoded_exactly(
    path, encode_idx, original, start, removed_count, inserted_bytes
):
    content = original[:start] + inserted_bytes + original[start + removed_count :]
    path.write_bytes(content)
    try:
        array = read_idx(path, (2, 3))
    except ValueError as error:
        assert str(path) in str(error)  # noqa: PT017  (either outcome is allowed)
    else:
        # Only gzip has a checksum, so a successful read must return the original values.
        assert encode_idx(array) == (UNCOMPRESSED if original is COMPRESSED else content)
