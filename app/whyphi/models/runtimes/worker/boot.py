"""A worker's first script. It is already confined, and has only the standard library so far."""

import json
import site
import socket
import sys
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location


class ModuleFinder:
    """Imports top-level modules from their files, without listing the folders that they are in."""

    def __init__(self, files: dict[str, str]) -> None:
        self._files = files

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return spec_from_file_location(name, self._files[name]) if name in self._files else None


if __name__ == "__main__":
    descriptor, sites, modules = json.loads(sys.argv[1])
    for directory in sites:
        site.addsitedir(directory)
    sys.meta_path.insert(0, ModuleFinder(modules))

    from whyphi.models.runtimes.worker.main import serve

    serve(socket.socket(fileno=descriptor))
