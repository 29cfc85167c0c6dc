"""Zip files whose bytes depend only on their contents, and that can't outgrow a limit."""

import io
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile, ZipInfo

from whyphi.schemas.errors import ModelRefused, TooLarge, WhyphiError

NO_LIMIT_MB = 2**30  # for an archive of our own making
_UNIX = 3


def write_archive(members: Mapping[str, bytes], *, compress: bool = True) -> bytes:
    buffer = io.BytesIO()
    with ZipFile(buffer, "w") as archive:
        for name, content in members.items():
            entry = ZipInfo(name)  # dated 1980, not now
            entry.create_system = _UNIX
            archive.writestr(entry, content, ZIP_DEFLATED if compress else ZIP_STORED, 1)
    return buffer.getvalue()


@contextmanager
def open_archive(data: bytes) -> Iterator[ZipFile]:
    """Damage that is found while reading, such as a wrong checksum, becomes `ModelRefused`."""
    try:
        with ZipFile(io.BytesIO(data)) as archive:
            yield archive
    except WhyphiError:
        raise
    except (
        BadZipFile,
        zlib.error,
        EOFError,
        NotImplementedError,
        ValueError,
        OverflowError,
    ) as error:
        raise ModelRefused(
            f"The model file is a truncated or damaged archive ({error}). Save and send it again."
        ) from error


def read_member(archive: ZipFile, name: str) -> bytes:
    entry = archive.getinfo(name)
    if entry.compress_type not in (ZIP_STORED, ZIP_DEFLATED) or entry.flag_bits & 1:
        raise BadZipFile(f"{name} is encrypted, or compressed by another method than deflate")
    # Given a size, zipfile inflates no more than that, whatever the stream really holds.
    with archive.open(entry) as member:
        return member.read(entry.file_size + 1)


def read_archive(data: bytes, max_unpacked_mb: int) -> dict[str, bytes]:
    with open_archive(data) as archive:
        check_unpacked_size(sum(entry.file_size for entry in archive.infolist()), max_unpacked_mb)
        return {name: read_member(archive, name) for name in archive.namelist()}


def check_unpacked_size(size: int, max_unpacked_mb: int) -> None:
    if size > max_unpacked_mb * 2**20:
        raise TooLarge(
            f"The model file unpacks to {size / 2**20:,.0f} MB, and the limit is "
            f"{max_unpacked_mb:,} MB. The operator can raise WHYPHI_MAX_UNPACKED_MB."
        )
