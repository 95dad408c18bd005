"""Recognizes directories that are the splits of a data set, such as train and test, and not its classes."""

import itertools
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

_SPLIT_WORD = re.compile(
    r"(?<![a-z])(train|test|val|dev|eval|holdout|(?:fold|split)[ _-]?\d+)"
    r"(?:ing|id|idation|uation)?(?:set|data|images)?(?![a-z])"
)
_SPLIT_NAMES = {"train", "training", "test", "testing", "val", "valid", "validation", "dev"}


def find_split_directories(root: Path, paths: Mapping[str, Sequence[str]]) -> list[str]:
    """Return the sorted names in `paths` that are splits. `paths` has the image files in each directory.

    One split word does not suffice, since "train" and "test_tube" are also classes. Two directories with
    different split words must also agree in the rest of their names, or have a subdirectory in common.
    """
    if {name.lower() for name in paths} <= _SPLIT_NAMES:
        return sorted(paths)
    matches = {
        name: match
        for name in paths
        if (match := _SPLIT_WORD.search(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()))
    }
    subdirectories = {
        name: {part for path in paths[name] for part in _get_subdirectories(root, path)} for name in matches
    }
    if len(paths) == len(matches) == 1:
        return [name for name in matches if len(subdirectories[name]) > 1]
    remainders = {name: _SPLIT_WORD.sub("", match.string, count=1) for name, match in matches.items()}
    splits = set()
    for first, second in itertools.combinations(matches, 2):
        is_numbered = matches[first][1][-1].isdigit()  # classes are often numbered too
        has_same_remainder = remainders[first] == remainders[second] and not is_numbered
        if matches[first][1] != matches[second][1] and (
            has_same_remainder or subdirectories[first] & subdirectories[second]
        ):
            splits |= {first, second}
    return sorted(splits)


def _get_subdirectories(root: Path, path: str) -> list[str]:
    """Return the directories between a top-level directory of `root` and the file `path`."""
    return path.removeprefix(str(root)).lstrip(os.sep).split(os.sep)[1:-1]  # noqa: PTH206  (a Path is slow)
