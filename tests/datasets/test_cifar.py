import tarfile

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fastnn.datasets import cifar10

IMAGES = np.random.default_rng(0).integers(256, size=(12, 32, 32, 3), dtype=np.uint8)
FILE_NAMES = [*(f"data_batch_{batch_index}.bin" for batch_index in range(1, 6)), "test_batch.bin"]


@pytest.fixture
def root(tmp_path):
    (directory := tmp_path / "unpacked" / "cifar-10-batches-bin").mkdir(parents=True)
    for batch_index, name in enumerate(FILE_NAMES):
        records = (
            bytes([index % 10]) + IMAGES[index].transpose(2, 0, 1).tobytes()
            for index in (2 * batch_index, 2 * batch_index + 1)
        )
        (directory / name).write_bytes(b"".join(records))
    with tarfile.open(tmp_path / "cifar-10-binary.tar.gz", "w:gz") as archive:
        archive.add(directory, directory.name)
    return tmp_path


@pytest.mark.parametrize(
    "relative_path", ["", "cifar-10-binary.tar.gz", "unpacked", "unpacked/cifar-10-batches-bin"]
)
def test_cifar10_loads_from_archive_or_extracted_files(root, relative_path):
    (x, y), (x_test, y_test) = cifar10(root / relative_path)
    assert_array_equal(np.concatenate([x, x_test]), IMAGES)
    assert (y.tolist(), y_test.tolist()) == (list(range(10)), [0, 1])


@pytest.mark.parametrize("name", ["cifar-10-binary.tar.gz", "unpacked/cifar-10-batches-bin/data_batch_3.bin"])
@pytest.mark.parametrize("removed_byte_count", [3, 1000])
def test_truncated_file_error_names_the_file(root, name, removed_byte_count):
    (file := root / name).write_bytes(file.read_bytes()[:-removed_byte_count])
    with pytest.raises(ValueError, match=rf"{file.name}.* truncated"):
        cifar10(file.parent)
