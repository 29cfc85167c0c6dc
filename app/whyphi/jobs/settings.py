"""The settings of jobs. Each field is also a server setting."""

from pydantic import BaseModel


class JobSettings(BaseModel):
    pass
