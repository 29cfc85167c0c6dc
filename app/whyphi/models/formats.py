"""Tells a model file's format from its content, and reads and writes the zip archives among them.

The client imports this module, so it loads no model and imports no numerical library.
"""

import io
import re
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Literal, get_args
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile, ZipInfo

from whyphi.schemas.errors import ModelRefused, TooLarge, WhyphiError

LibraryFormat = Literal["skops", "xgboost", "lightgbm", "catboost", "onnx", "pickle"]
"""What a package may hold. A pickle is accepted only inside one, and opened only by a worker."""

Format = Literal["package", LibraryFormat]

MANIFEST = "whyphi.json"
SKOPS_SCHEMA = "schema.json"
REGISTER = "`whyphi register model.joblib --background data.csv --description ...`"

_TEXT = rb"(?:\xef\xbb\xbf)?\s*"
_PICKLE = rb"\x80[\x02-\x05]|c[\w.]+\n\w+\n"
_COMPRESSED = rb"\x78[\x01\x5e\x9c\xda]|\x1f\x8b|BZh|\xfd7zXZ|\x5d\x00\x00|\x04\x22\x4d\x18"
_ACCEPTED = (
    "Send a skops file, XGBoost JSON or UBJSON, LightGBM text, CatBoost .cbm or ONNX. For a "
    f"model of any other kind, run {REGISTER} where the model was trained."
)
_FORMATS: dict[bytes, Format] = {
    rb"CBM1": "catboost",
    _TEXT + rb"tree\s+version=": "lightgbm",
    _TEXT + rb"\{.{0,200}learner": "xgboost",
    rb"\x08[\x01-\x3f][\x12\x1a\x22\x28\x32\x3a\x42]": "onnx",  # a version, then another field
}
_MISTAKES = {
    rb"\s*\Z": "empty",
    _PICKLE: ("a pickle or joblib file, which the server never opens, since it can run any code"),
    _COMPRESSED: (
        "compressed, like a joblib file saved with `compress`; the server never opens pickles"
    ),
    rb"\x89HDF": "an HDF5 file, as Keras saves; export the model to ONNX",
    rb"binf": "in XGBoost's retired binary format; save it with `save_model('model.json')`",
    rb"version https://git-lfs": "a Git LFS pointer; fetch the model with `git lfs pull`",
    rb"\xff\xfe|\xfe\xff": "UTF-16 text; send the file as its library saved it",
    _TEXT + rb"[\[{]": "JSON, but not as XGBoost's `save_model` writes it",
}

NO_LIMIT_MB = 2**30  # for an archive of our own making
_UNIX = 3


class UnreviewedTypes(ModelRefused):
    """The file holds types whose loading may run code. Only a confined process may load it."""

    code = "unreviewed_types"


def format_of(data: bytes) -> Format:
    """Tell a model file's format from its bytes, or raise `ModelRefused` saying what it is."""
    if data.startswith(b"PK\x03\x04"):
        return _format_of_archive(data)
    start = data[:1024]
    for pattern, format in _FORMATS.items():
        if re.match(pattern, start, re.DOTALL):
            return format
    found = (what for pattern, what in _MISTAKES.items() if re.match(pattern, start))
    raise _refusal(next(found, "in no format that whyphi reads"))


def is_pickle(data: bytes) -> bool:
    """Whether the bytes start like a pickle of any protocol, or one that joblib compressed."""
    return re.match(_PICKLE + b"|" + _COMPRESSED, data) is not None


def is_torch_archive(data: bytes) -> bool:
    """Whether the bytes are a zip archive from `torch.save`, whose first member is a pickle."""
    return re.match(rb"PK\x03\x04.{26}[^/]*/data\.pkl", data, re.DOTALL) is not None


def member_for(format: LibraryFormat) -> str:
    """The name under which a package holds a library's own file."""
    return f"library.{format}"


def library_needed(data: bytes) -> LibraryFormat | None:
    """The format of the file itself, or of the one inside it if it is a package that has one."""
    format = format_of(data)
    if format != "package":
        return format
    with open_archive(data) as archive:
        names = archive.namelist()
    return next((each for each in get_args(LibraryFormat) if member_for(each) in names), None)


def _format_of_archive(data: bytes) -> Format:
    with open_archive(data) as archive:
        names = archive.namelist()
    if MANIFEST in names:
        return "package"
    if SKOPS_SCHEMA in names:
        return "skops"
    if any(name.endswith(("/data.pkl", ".weights.h5")) for name in names):
        raise _refusal("a PyTorch or Keras archive")
    raise _refusal("a zip archive of something else; send the model file itself")


def _refusal(what: str) -> ModelRefused:
    return ModelRefused(f"The model file is {what}. {_ACCEPTED}")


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
