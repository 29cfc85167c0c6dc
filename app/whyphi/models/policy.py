"""What the operator allows a model to be and to do."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, SecretStr, ValidationInfo, field_validator
from pydantic.dataclasses import dataclass

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_OUR_HEADERS = ("accept-encoding", "content-length", "content-type", "transfer-encoding")


@dataclass(frozen=True)
class RemoteCredential:
    """Secret HTTP headers, and the only model servers that they may be sent to."""

    hosts: Annotated[tuple[str, ...], Field(min_length=1)]
    authorization: SecretStr | None = None
    headers: dict[str, SecretStr] = Field(default_factory=dict)

    def __post_init__(self) -> None:
        # No name is quoted: a bad one may be a whole header, with its secret.
        names = [name.lower() for name in self.all_headers()]
        if not names:
            raise ValueError("a credential needs `authorization` or `headers`")
        if not all(map(_HEADER_NAME.fullmatch, names)):
            raise ValueError("a key of a credential's `headers` is not the name of an HTTP header")
        if len(set(names)) < len(self.headers) + (self.authorization is not None):
            raise ValueError("a credential gives one header twice")
        if not set(names).isdisjoint(_OUR_HEADERS):
            raise ValueError(f"a credential can't set any of {', '.join(_OUR_HEADERS)}")

    def all_headers(self) -> dict[str, SecretStr]:
        if self.authorization is None:
            return self.headers
        return self.headers | {"Authorization": self.authorization}


class ModelPolicy(BaseModel):
    """What registered models may do. Each field is also a server setting."""

    model_config = ConfigDict(frozen=True, hide_input_in_errors=True)

    model_code: Literal["confined", "unconfined", "forbidden"] = Field(
        default="confined", description="Whether a model's own code runs, and how."
    )
    code_workers: int = Field(default=4, ge=1, description="For one model, in each process.")
    code_seconds: float = Field(default=30, gt=0, description="For one call of a model's code.")
    code_memory_mb: int = Field(default=4096, gt=0, description="For one worker.")
    package_index: SecretStr | None = Field(default=None, description="To install libraries from.")
    wheelhouse: Path | None = Field(default=None, description="A folder of wheels to install.")
    environment_dir: Path | None = Field(default=None, description="Where they are installed.")
    data_dir: Path | None = Field(default=None, description="What no worker may be able to read.")
    load_seconds: float = Field(default=300, gt=0, description="Time to load and verify a model.")
    load_memory_mb: int = Field(default=4096, gt=0, description="Memory to check an upload in.")
    max_unpacked_mb: int = Field(default=2048, gt=0, description="A model file's unpacked size.")
    remote_hosts: tuple[str, ...] = Field(
        default=(), description="The `host` or `host:port` of each permitted model server."
    )
    remote_credentials: dict[str, RemoteCredential] = Field(
        default={}, description="Credentials and their hosts, by the name that a spec uses."
    )
    remote_timeout_seconds: float = Field(default=30, gt=0, description="Per call to a model.")

    @field_validator("remote_credentials", mode="before")
    @classmethod
    def _bind_to_hosts(cls, credentials: Any, info: ValidationInfo) -> Any:
        """A credential may leave out its hosts only if there is no choice of host."""
        if not isinstance(credentials, dict):
            return credentials
        hosts = info.data.get("remote_hosts", ())
        bound = dict(credentials)
        for name, given in credentials.items():
            if isinstance(given, str | SecretStr) and len(hosts) == 1:
                bound[name] = {"authorization": given, "hosts": hosts}
            elif not isinstance(given, RemoteCredential) and not _names_its_hosts(given):
                raise ValueError(
                    "each credential must name the hosts that it may be sent to, as in "
                    '{"NAME": {"authorization": "Bearer ...", "hosts": ["HOST:PORT"]}}, '
                    "and may have no other key but `headers`"
                )
        return bound


def _names_its_hosts(given: object) -> bool:
    keys = set(given) if isinstance(given, dict) else set()
    return {"hosts"} <= keys <= {"hosts", "authorization", "headers"}
