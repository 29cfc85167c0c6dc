"""What the operator allows a model to be and to do."""

from pydantic import BaseModel, ConfigDict, Field, SecretStr


class ModelPolicy(BaseModel):
    """Each field is also a server setting."""

    model_config = ConfigDict(frozen=True)

    trusted_types: tuple[str, ...] = Field(
        default=(), description="Types that a skops file may hold beyond the reviewed list."
    )
    load_seconds: float = Field(default=300, gt=0, description="Time to load and verify an upload.")
    load_memory_mb: int = Field(default=4096, gt=0, description="Memory to do that in.")
    max_unpacked_mb: int = Field(default=2048, gt=0, description="A model file's unpacked size.")
    remote_hosts: tuple[str, ...] = Field(
        default=(), description="The `host` or `host:port` of each permitted model server."
    )
    remote_credentials: dict[str, SecretStr] = Field(
        default={}, description="`Authorization` header values, by the name that a spec uses."
    )
    remote_timeout_seconds: float = Field(default=30, gt=0, description="Per call to a model.")
