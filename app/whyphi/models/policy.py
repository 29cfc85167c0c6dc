"""What the operator allows a model to be and to do."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, SecretStr, ValidationInfo, field_validator
from pydantic.dataclasses import dataclass


@dataclass(frozen=True)
class RemoteCredential:
    """An `Authorization` header's value, and the only model servers that it may be sent to."""

    authorization: SecretStr
    hosts: Annotated[tuple[str, ...], Field(min_length=1)]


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
            elif not isinstance(given, RemoteCredential) and not _has_both_keys(given):
                raise ValueError(
                    "each credential must name the hosts that it may be sent to, as in "
                    '{"NAME": {"authorization": "Bearer ...", "hosts": ["HOST:PORT"]}}'
                )
        return bound


def _has_both_keys(given: object) -> bool:
    return isinstance(given, dict) and given.keys() == {"authorization", "hosts"}
