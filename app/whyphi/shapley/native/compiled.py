"""The one way that whyphi compiles a function."""

import hashlib
import os
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])

# No kernel is called from C, and a check on every division would keep loops from being vectorised.
_OPTIONS = {"nogil": True, "no_cfunc_wrapper": True, "error_model": "numpy"}


@cache
def _digest(*files: Path) -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:16]


@cache
def cache_directory() -> Path | None:
    """A private directory for this version of the kernels, or None if none can be had.

    numba notices a change only in a kernel's own file, and would keep stale code when a helper
    in another file changes. Its cache files are pickles, so nobody else may write there.
    """
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    version = _digest(*sources)
    if numba.config.BOUNDSCHECK:  # numba's own cache doesn't tell checked code from unchecked
        version += "-boundscheck"
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "whyphi"
    for root in (
        Path(os.environ.get("WHYPHI_KERNEL_CACHE") or user_cache),
        Path(tempfile.gettempdir()) / f"whyphi-{os.getuid()}",
    ):
        try:
            root = root.expanduser()
            root.mkdir(mode=0o700, parents=True, exist_ok=True)
            if root.stat().st_uid == os.getuid() and os.access(root, os.W_OK):
                (root / version).mkdir(mode=0o700, exist_ok=True)
                return root / version
        except (OSError, RuntimeError):
            continue
    return None


def compiled(**options: Any) -> Callable[[Function], Function]:
    """`numba.njit`, cached on disk and free of the GIL.

    A kernel may be in any package, but may call only those of its own file and of `shapley`: the
    cache notices changes in no others.
    """

    def decorate(function: Function) -> Function:
        # numba unpickles a stale index before it checks it, and fails if a class has been renamed.
        if directory := cache_directory():
            directory /= _digest(Path(function.__code__.co_filename))
        # numba reads this setting as it decorates, so other packages' kernels are unaffected.
        theirs, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(directory)
        try:
            compile_lazily = numba.njit(cache=directory is not None, **_OPTIONS, **options)
            return cast(Function, compile_lazily(function))
        finally:
            numba.config.CACHE_DIR = theirs

    return decorate


def subroutine(**options: Any) -> Callable[[Function], Function]:
    """`compiled`, for a function that allocates nothing and that only kernels call.

    It has no entry from Python, which takes longer to compile than most functions do. So a call
    from Python crashes.
    """
    return compiled(_nrt=False, no_cpython_wrapper=True, **options)
