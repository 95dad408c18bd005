"""Downloads a data set's files into the cache, and verifies their checksums."""

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class RemoteDataset:
    """A data set's base URL, and the SHA-256 checksum of each file under it."""

    name: str
    url: str
    checksums: Mapping[str, str]


def download_dataset(dataset: RemoteDataset) -> Path:
    """Download the missing or corrupt files of `dataset`, and return its cache directory."""
    # Imported here because it is slow to import, and most programs download nothing.
    import pooch  # type: ignore[import-untyped]  # noqa: PLC0415

    cache_root = os.environ.get("FASTNN_DATA") or pooch.os_cache("fastnn")
    directory = Path(cache_root).expanduser() / dataset.name
    for name, checksum in dataset.checksums.items():
        try:
            pooch.retrieve(
                dataset.url + name,
                known_hash=f"sha256:{checksum}",
                fname=name,
                path=directory,
                progressbar=sys.stderr.isatty(),
            )
        except (OSError, ValueError) as error:  # pooch reports a wrong checksum as a ValueError.
            raise OSError(
                f"could not download {dataset.url}{name} into {directory}: {error}\nCopy "
                f"{', '.join(dataset.checksums)} to a directory and call {dataset.name}(root=directory). Set "
                "FASTNN_DATA to use another cache directory."
            ) from error
    return directory
