import gzip
import hashlib
import subprocess
import sys

import numpy as np
import pytest

from fastnn.datasets import digits, fashion_mnist, mnist


@pytest.fixture(autouse=True)
def forbid_downloads(monkeypatch):
    monkeypatch.setitem(sys.modules, "pooch", None)


def test_digits_have_the_documented_shapes_and_types():
    for (x, y), row_count in zip(digits(), (1437, 360), strict=True):
        assert (x.shape, x.dtype, x.min(), x.max()) == ((row_count, 8, 8, 1), np.uint8, 0, 16)
        assert (y.shape, y.dtype) == ((row_count,), np.int64)


def test_digits_test_split_has_a_fifth_of_each_class():
    (_, y), (_, y_test) = digits()
    class_counts = np.bincount(np.concatenate([y, y_test]))
    assert class_counts.tolist() == [178, 182, 177, 183, 181, 182, 181, 179, 174, 180]
    assert np.abs(np.bincount(y_test) - class_counts / 5).max() < 1


def test_digits_and_their_split_are_deterministic():
    digits()[0][0][:] = 0  # Mutating one result must not affect later calls.
    content = b"".join(array.astype(np.uint8).tobytes() for split in digits() for array in split)
    assert hashlib.sha256(content).hexdigest()[:16] == "28d636f2f47ec885"


@pytest.mark.parametrize("load_dataset", [mnist, fashion_mnist])
def test_loading_does_not_modify_root(load_dataset, idx_directory, assert_loaded):
    original_contents = {path: path.read_bytes() for path in idx_directory.iterdir()}
    assert_loaded(load_dataset(root=idx_directory))
    assert {path: path.read_bytes() for path in idx_directory.iterdir()} == original_contents


@pytest.mark.parametrize("convert", [bytes, gzip.decompress], ids=["gzip", "plain"])
@pytest.mark.parametrize("suffix", ["", ".gz"])
@pytest.mark.parametrize("infix", ["-idx", ".idx"])
def test_files_load_with_any_name_variant_and_compression(
    idx_directory, assert_loaded, convert, suffix, infix
):
    for path in list(idx_directory.iterdir()):
        renamed = path.rename(idx_directory / (path.stem.replace("-idx", infix) + suffix))
        renamed.write_bytes(convert(renamed.read_bytes()))
    assert_loaded(mnist(idx_directory))


def test_directory_with_a_data_file_name_is_skipped(idx_directory, assert_loaded):
    (idx_directory / "train-images-idx3-ubyte").mkdir()
    assert_loaded(mnist(idx_directory))


def test_tilde_in_root_is_expanded(idx_directory, assert_loaded, monkeypatch):
    monkeypatch.setenv("HOME", str(idx_directory.parent))
    assert_loaded(mnist(f"~/{idx_directory.name}"))


def test_missing_file_error_names_the_file(idx_directory):
    (idx_directory / "t10k-labels-idx1-ubyte.gz").unlink()
    with pytest.raises(FileNotFoundError, match=r"data lacks .*t10k-labels-idx1-ubyte\.gz"):
        mnist(idx_directory)


@pytest.mark.parametrize("name", ["absent", "train-images-idx3-ubyte.gz"])
def test_root_that_is_not_a_directory_is_rejected(idx_directory, name):
    with pytest.raises(FileNotFoundError, match=f"{name}' is not a directory"):
        mnist(idx_directory / name)


def test_mismatched_image_and_label_counts_are_rejected(idx_directory, encode_idx):
    (idx_directory / "train-labels-idx1-ubyte.gz").write_bytes(encode_idx(np.zeros(4, np.uint8)))
    with pytest.raises(ValueError, match=r"train-images.* 5 images.*train-labels.* 4 labels"):
        mnist(idx_directory)


def test_importing_datasets_does_not_import_pooch():
    program = "import sys, fastnn.datasets; print('pooch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "False"
