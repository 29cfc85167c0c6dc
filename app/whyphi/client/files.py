"""Output files, which are either whole or absent."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from whyphi.schemas.errors import InvalidInput

FilePath = str | os.PathLike[str]


@contextmanager
def replacing(path: FilePath) -> Iterator[BinaryIO]:
    """A draft beside `path`, which takes its place only if the block ends well."""
    final = Path(path).resolve()
    if final.exists() and not final.is_file():
        raise InvalidInput(f"{path} is not an ordinary file. Name a file to write.")
    draft = final.with_name(f".whyphi-{secrets.token_hex(8)}.part")
    try:
        # A file that is replaced is not opened to more readers than it had.
        draft.touch(final.stat().st_mode & 0o777 | 0o200 if final.exists() else 0o666, False)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(final)
    finally:
        draft.unlink(missing_ok=True)
