"""The settings of jobs. Each field is also a server setting."""

from importlib.util import find_spec
from typing import Self

from loky import cpu_count
from pydantic import BaseModel, Field, FilePath, model_validator


class JobSettings(BaseModel):
    job_workers: int = Field(
        default_factory=cpu_count, gt=0, description="Processes for jobs. By default, one per core."
    )
    job_niceness: int = Field(
        default=10, ge=0, le=19, description="How far below the server's their priority is."
    )
    max_job_hours: float = Field(
        default=4, gt=0, le=10_000, description="The most that a job may take of `job_workers`."
    )
    max_open_jobs: int = Field(default=100, gt=0, description="Queued or running, in all.")
    job_lease_seconds: float = Field(
        default=10, ge=1, description="How long a silent replica keeps its jobs."
    )
    dask_address: str | None = Field(
        default=None, description="A Dask scheduler, to run jobs in place of local processes."
    )
    dask_tls_ca_file: FilePath | None = Field(default=None, description="For a `tls://` address.")
    dask_tls_cert: FilePath | None = Field(default=None, description="The client's certificate.")
    dask_tls_key: FilePath | None = Field(
        default=None, description="Its key, unless the certificate's file holds it."
    )

    @model_validator(mode="after")
    def _dask_is_usable(self) -> Self:
        if self.dask_address is None:
            return self
        if find_spec("distributed") is None:
            raise ValueError("dask_address needs the extra: pip install 'whyphi[dask]'")
        has_files = self.dask_tls_ca_file or self.dask_tls_cert or self.dask_tls_key
        if has_files and not self.dask_address.startswith("tls://"):
            raise ValueError("with TLS files, dask_address must start with tls://")
        if has_files and not (self.dask_tls_ca_file and self.dask_tls_cert):
            raise ValueError("TLS needs both dask_tls_ca_file and dask_tls_cert")
        return self
