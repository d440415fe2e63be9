"""Infers splits from directory names, with the keywords of Hugging Face's ImageFolder."""

import os
import re
from collections.abc import Sequence

_SPLIT_BY_KEYWORD = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev"], "validation"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation"], "test"),
}


def infer_splits(file_names: Sequence[str]) -> list[str] | None:
    """Returns each file's split, or None unless the directories name at least two splits.

    The outermost directory with a keyword decides, below the directory that all files share. A
    keyword can be part of a name, as in `train2017`, if every file is in such a directory.
    Otherwise `test_tube` could be a class, so only whole names count, and other files are "train".
    """
    directories = [name.replace("\\", "/").rpartition("/")[0].casefold() for name in file_names]
    parts = {name: os.path.normpath(name).split(os.sep) for name in set(directories)}  # noqa: PTH206
    shared_count = len(os.path.commonprefix(list(parts.values())))  # noqa: RUF071
    parts = {name: names[shared_count:] for name, names in parts.items()}
    splits = {
        name: _find_split(re.split(r"[-._ 0-9/]", "/".join(names))) for name, names in parts.items()
    }
    if not all(splits.values()):
        splits = {name: _find_split(names) or "train" for name, names in parts.items()}
    return [splits[name] for name in directories] if len(set(splits.values())) > 1 else None


def _find_split(words: Sequence[str]) -> str:
    return next((_SPLIT_BY_KEYWORD[word] for word in words if word in _SPLIT_BY_KEYWORD), "")
