"""Which files a data key names. The reader and the run's fingerprint both ask here."""

import glob
from pathlib import Path

# Files that lie beside the data in a folder. Spark marks a finished one with _SUCCESS.
NOT_DATA = ("_", "readme", "license", "licence")


def files_named(name: str | Path) -> list[Path]:
    """One file, the files under a folder, or the matches of a pattern such as data/train-*."""
    path = Path(name)
    if path.is_file():  # first, since a real name may have brackets or a star
        return [path]
    if path.is_dir():
        # glob leaves hidden files out.
        found = [path / match for match in glob.glob("**", root_dir=path, recursive=True)]
        found = [file for file in found if not file.name.lower().startswith(NOT_DATA)]
    else:
        found = [Path(match) for match in glob.glob(str(name), recursive=True)]
    return sorted(file for file in found if file.is_file())
