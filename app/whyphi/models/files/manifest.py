"""What a package says about itself. Any release can read this, whatever is installed."""

from pydantic import ValidationError

from whyphi.models.files.archive import open_archive, read_member
from whyphi.models.files.formats import MANIFEST
from whyphi.schemas.base import Response
from whyphi.schemas.errors import ModelRefused
from whyphi.schemas.signature import Signature

FORMAT = 1
"""Raised when an older release would misread a package. Every earlier format stays readable."""


class Manifest(Response):
    format: int
    signature: Signature
    source: str  # the library and the kind of model, such as "scikit-learn RandomForestClassifier"
    library_versions: dict[str, str]  # where the package was made
    embeds_training_rows: bool  # true if it does or may, so that it is other people's data too


def read_manifest(data: bytes) -> Manifest:
    """Loads no model and imports no library."""
    with open_archive(data) as archive:
        try:
            return Manifest.model_validate_json(read_member(archive, MANIFEST))
        except (KeyError, ValidationError) as error:
            raise ModelRefused(f"The package has no valid {MANIFEST}. Make it again.") from error
