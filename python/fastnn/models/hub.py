"""Downloads single files of a model on huggingface.co into the cache of `huggingface_hub`."""

import os
import re
from functools import partial
from pathlib import Path

from tqdm import tqdm

from ..base.optional import import_optional


def is_hub_name(name: str | os.PathLike[str]) -> bool:
    """Return whether `name` has the form "owner/model" or "model", and is not a local path."""
    return (
        isinstance(name, str)
        and re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name) is not None
        and not name.endswith(".safetensors")
        and not Path(name).exists()
    )


class HubRepository:
    """The files of the latest commit of the model `name`. Offline, those of the cached commit."""

    def __init__(self, name: str) -> None:
        self._hub, self._name = import_optional("huggingface_hub", "downloading weights"), name
        # This also caches the list of files, without which an absent file and an uncached one look alike.
        directory = self._hub.snapshot_download(
            name, allow_patterns="config.json", tqdm_class=partial(tqdm, disable=True)
        )
        self.directory = Path(directory)  # named by the commit hash
        files = self._hub.get_cached_repo_tree(name, revision=self.directory.name)
        self._filenames = {file.path for file in files}

    def find_file(self, filename: str) -> Path | None:
        """Return the downloaded file, or None if the model has none."""
        if filename not in self._filenames:
            return None
        return Path(self._hub.hf_hub_download(self._name, filename, revision=self.directory.name))
