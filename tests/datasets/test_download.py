import dataclasses
import hashlib
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pooch
import pytest

from fastnn.datasets import catalog, fashion_mnist, mnist

FIRST_FILE = "train-images-idx3-ubyte.gz"


@pytest.fixture(autouse=True)
def server(idx_directory, monkeypatch):
    """An HTTP server on the loopback interface that serves `idx_directory` as both data sets."""

    class Handler(SimpleHTTPRequestHandler):
        def __init__(self, *arguments):
            super().__init__(*arguments, directory=idx_directory)

        def log_request(self, *_):
            self.server.requested_paths.append(self.path.lstrip("/"))

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requested_paths = []
        url = f"http://127.0.0.1:{server.server_port}/"
        for constant in ("_MNIST", "_FASHION_MNIST"):
            dataset = getattr(catalog, constant)
            checksums = {
                name: hashlib.sha256((idx_directory / name).read_bytes()).hexdigest()
                for name in dataset.checksums
            }
            local_dataset = dataclasses.replace(dataset, url=url, checksums=checksums)
            monkeypatch.setattr(catalog, constant, local_dataset)
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}).start()
        yield server
        server.shutdown()


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("FASTNN_DATA", "~/cache")
    return tmp_path / "cache"


def test_each_data_set_is_downloaded_once_into_a_separate_directory(server, cache, arrays, assert_loaded):
    for load_dataset in (mnist, fashion_mnist):
        server.requested_paths.clear()
        assert_loaded(load_dataset())
        assert_loaded(load_dataset())
        assert server.requested_paths == list(arrays)
        assert {path.name for path in (cache / load_dataset.__name__).iterdir()} == set(arrays)


def test_cache_defaults_to_the_system_cache_directory(tmp_path, monkeypatch, assert_loaded):
    monkeypatch.delenv("FASTNN_DATA")
    monkeypatch.setattr(pooch, "os_cache", lambda project: tmp_path / "system" / project)
    assert_loaded(mnist())
    assert (tmp_path / "system" / "fastnn" / "mnist" / FIRST_FILE).is_file()


def test_corrupt_cached_file_is_downloaded_again(server, cache, arrays, assert_loaded):
    mnist()
    (cache / "mnist" / FIRST_FILE).write_bytes(b"corrupt")
    assert_loaded(mnist())
    assert server.requested_paths == [*arrays, FIRST_FILE]


def test_checksum_mismatch_caches_nothing(idx_directory, cache):
    (idx_directory / FIRST_FILE).write_bytes(b"<!DOCTYPE html>")
    with pytest.raises(OSError, match=r"(?s)SHA256.*does not match.*mnist\(root="):
        mnist()
    assert list((cache / "mnist").iterdir()) == []


def test_download_error_suggests_root(idx_directory, cache):
    (idx_directory / FIRST_FILE).unlink()
    with pytest.raises(OSError, match=rf"(?s){FIRST_FILE}.*404 Client.*fashion_mnist\(root="):
        fashion_mnist()
    assert list((cache / "fashion_mnist").iterdir()) == []


def test_unusable_cache_error_suggests_the_environment_variable(cache):
    cache.write_text("a file instead of a directory")
    with pytest.raises(OSError, match="Set FASTNN_DATA to use another cache directory"):
        mnist()
