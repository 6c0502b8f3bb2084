"""The folders that Hugging Face's `save_to_disk` writes."""

import json
import os
from typing import Any

from jaxdata._base.errors import DataError
from jaxdata._storage.paths import exists, file_at, is_file


def saved_files(folder: str) -> list[str] | None:
    """The data files of such a folder, in order. `map` leaves other Arrow files beside them."""
    if splits := _entry(folder, "dataset_dict.json", "splits"):
        paths = ", ".join(repr(os.path.join(folder, str(split))) for split in splits)
        raise DataError(f"{folder} holds several splits. Load one of them: {paths}.")
    listed = _entry(folder, "state.json", "_data_files")
    if listed is None:
        return None
    names = [each.get("filename") if isinstance(each, dict) else None for each in listed]
    if not names or not all(isinstance(n, str) and n == os.path.basename(n) for n in names):
        raise DataError(
            f"{os.path.join(folder, 'state.json')} doesn't list the data files of its folder. Save"
            " the dataset again."
        )
    return [os.path.join(folder, str(name)) for name in names]


def _entry(folder: str, name: str, key: str) -> list[Any] | None:
    path = os.path.join(folder, name)
    if not is_file(path):
        return None
    data = file_at(path).read(0, 2**26)
    try:
        content = json.loads(data)
    except (ValueError, RecursionError) as error:
        if exists(os.path.join(folder, "dataset_info.json")) or key.encode() in data:
            raise DataError(f"{path} is damaged: {error}. Fetch or save it again.") from None
        return None  # A data file with that name.
    found = content.get(key) if isinstance(content, dict) else None
    return found if isinstance(found, list) else None
