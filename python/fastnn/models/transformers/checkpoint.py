"""The files of a checkpoint, on huggingface.co or in a directory. None of them is run as code."""

import json
import os
from pathlib import Path, PurePosixPath

from ..hub import HubRepository, is_hub_name
from .config import Config


class Checkpoint:
    """The model `name`, with its config.json as `config`. Other files are downloaded at first use."""

    def __init__(self, name: str | os.PathLike[str]) -> None:
        if not isinstance(name, str | os.PathLike):
            raise TypeError(f"name must be a model on huggingface.co or a directory, got {name!r:.60}")
        self.name = os.fspath(name)
        self._repository = HubRepository(self.name) if is_hub_name(name) else None
        self._directory = self._repository.directory if self._repository else Path(name).expanduser()
        if not self._directory.is_dir():
            raise FileNotFoundError(
                "name must be a directory, or a model on huggingface.co such as "
                f"'google-bert/bert-base-uncased', got {self.name!r}"
            )
        self.config = self.read_config("config.json", is_required=True)

    def find_file(self, filename: str) -> Path | None:
        """Return the path of `filename`, which is relative to the checkpoint, or None if it is absent."""
        relative_path = PurePosixPath(filename)
        if relative_path.is_absolute() or ".." in relative_path.parts or "\\" in filename:
            raise ValueError(f"{self.name} names the file {filename!r}, expected one inside its directory")
        if self._repository is not None:
            return self._repository.find_file(str(relative_path))
        return path if (path := self._directory / relative_path).is_file() else None

    def require_file(self, filename: str) -> Path:
        if (path := self.find_file(filename)) is None:
            raise FileNotFoundError(f"the checkpoint {self.name} has no {filename}")
        return path

    def read_json(self, filename: str) -> object:
        try:
            return json.loads(self.require_file(filename).read_bytes())
        except (json.JSONDecodeError, UnicodeError, RecursionError) as error:
            raise ValueError(f"{self.name}/{filename} is not valid JSON: {error}") from error

    def read_config(self, filename: str, *, is_required: bool = False) -> Config:
        """Return the settings in `filename`. An absent file has none, unless it `is_required`."""
        values = self.read_json(filename) if is_required or self.find_file(filename) else {}
        return Config(values, f"{self.name}/{filename}")
