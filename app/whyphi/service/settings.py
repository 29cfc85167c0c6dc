"""Every setting. Each is also the variable `WHYPHI_` followed by its name in capitals."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    BeforeValidator,
    Field,
    HttpUrl,
    SecretStr,
    StringConstraints,
    ValidationError,
    field_validator,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict, SettingsError

from whyphi.jobs.settings import JobSettings
from whyphi.models.policy import ModelPolicy
from whyphi.schemas.errors import InvalidInput
from whyphi.schemas.keys import ADMIN_KEY_FILE, DEFAULT_DATA_DIR
from whyphi.schemas.validation import invalid_request

MB = 2**20
SIGNING_KEY_FILE = "signing.key"


def _split(value: Any) -> Any:
    if isinstance(value, str):
        return [item for part in value.strip("[]").split(",") if (item := part.strip(' "'))]
    return value


PublicKey = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{64}$")]
Listed = BeforeValidator(_split)


class Settings(BaseSettings, ModelPolicy, JobSettings):
    model_config = SettingsConfigDict(
        env_prefix="WHYPHI_", env_ignore_empty=True, frozen=True, hide_input_in_errors=True
    )

    host: str = Field(default="127.0.0.1", description="The address to listen on.")
    port: int = Field(default=8000, ge=0, le=65535, description="The port to listen on.")
    public_url: str | None = Field(
        default=None, description="Where browsers reach the server: https://whyphi.example.com."
    )
    workers: int = Field(default=1, ge=1, le=256, description="Processes that serve requests.")
    drain_seconds: int = Field(default=20, ge=0, description="For requests in flight, on SIGTERM.")
    data_dir: Path = Field(default=DEFAULT_DATA_DIR, description="For SQLite and key files.")
    database_url: SecretStr | None = Field(default=None, description="PostgreSQL, if not SQLite.")
    admin_key: SecretStr | None = Field(
        default=None, description=f"The first key. By default, generated into `{ADMIN_KEY_FILE}`."
    )
    signing_key: SecretStr | None = Field(
        default=None, description="Signs the chain: 64 random hex digits. PostgreSQL needs it."
    )
    former_public_keys: Annotated[tuple[PublicKey, ...], NoDecode, Listed] = Field(
        default=(), description="Of earlier signing keys, so that their seals still verify."
    )
    cache_mb: int = Field(default=2048, gt=0, description="For loaded models, in each process.")
    model_memory_mb: int = Field(default=256, ge=0, description="For one model's prepared tables.")
    max_upload_mb: int = Field(default=1024, gt=0, description="A registration, or a file of rows.")
    max_json_mb: int = Field(default=64, gt=0, description="A batch's JSON body.")
    max_inline_rows: int = Field(default=20_000, gt=0, description="A batch that is not a job.")

    # As `ModelPolicy` has it, but written with commas.
    remote_hosts: Annotated[tuple[str, ...], NoDecode, Listed] = ()

    @field_validator("port", mode="before")
    @classmethod
    def _not_a_link(cls, port: Any) -> Any:
        """Kubernetes sets WHYPHI_PORT to the address of any Service that is named whyphi."""
        return cls.model_fields["port"].default if str(port).startswith("tcp://") else port

    @field_validator("public_url")
    @classmethod
    def _is_an_origin(cls, url: str | None) -> str | None:
        """Return it as a browser writes an origin: in lower case, and without a default port."""
        if url is None:
            return None
        with suppress(ValidationError):
            parsed = HttpUrl(url)
            if parsed.path == "/" and not (parsed.username or parsed.query or parsed.fragment):
                return str(parsed).rstrip("/?#")
        raise ValueError("give a scheme and a host with no path, as in https://whyphi.example.com")

    @field_validator("database_url")
    @classmethod
    def _is_postgresql(cls, url: SecretStr | None) -> SecretStr | None:
        if url is not None and not url.get_secret_value().startswith(("postgresql", "postgres:")):
            raise ValueError("it must start with postgresql://; leave it out to use SQLite")
        return url

    @field_validator("signing_key")
    @classmethod
    def _is_a_seed(cls, key: SecretStr | None) -> SecretStr | None:
        if key is not None and not re.fullmatch("[0-9a-fA-F]{64}", key.get_secret_value().strip()):
            raise ValueError("it must be 64 hex digits, as from `openssl rand -hex 32`")
        return key

    def model_policy(self) -> ModelPolicy:
        """Only the settings for opening models, so that no key reaches a process that does so."""
        return ModelPolicy(**{name: getattr(self, name) for name in ModelPolicy.model_fields})


def read_settings(**options: Any) -> Settings:
    """Read the settings from the environment. A command's options override it, unless None."""
    given = {name: value for name, value in options.items() if value is not None}

    def as_written(name: Any) -> str:
        return f"--{name}".replace("_", "-") if name in given else f"WHYPHI_{name}".upper()

    try:
        return Settings(**given)
    except ValidationError as error:
        raise invalid_request(
            {**each, "loc": [*map(as_written, each["loc"][:1])] or ["Settings"]}
            for each in error.errors()
        ) from None
    except SettingsError as error:  # it names the field, and not the value
        raise InvalidInput(f"A WHYPHI_ variable is not valid JSON: {error}.") from None
