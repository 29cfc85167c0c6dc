"""How an operation is written once for both clients.

An operation is a generator that does no I/O. It yields steps, and a client carries out each one,
blocking or awaiting, and sends back the outcome or throws in the exception.
"""

from collections.abc import Callable, Coroutine, Generator, Mapping
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from dataclasses import dataclass, field
from functools import wraps
from pathlib import Path
from types import MethodType
from typing import (
    Any,
    BinaryIO,
    Concatenate,
    Generic,
    NamedTuple,
    ParamSpec,
    Self,
    TypeVar,
    overload,
)

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Call:
    """One HTTP request. Its outcome is the response."""

    method: str
    path: str
    query: Mapping[str, Any] = field(default_factory=dict)
    headers: Mapping[str, str] = field(default_factory=dict)
    body: bytes | Path | None = None
    parts: Mapping[str, bytes] | None = None
    save_to: BinaryIO | None = None  # takes the body of a 200, a piece at a time
    repeatable: bool = False  # for a method other than GET: sending it twice is as good as once


class Pause(NamedTuple):
    seconds: float


class Work(NamedTuple):
    """Something slow, which must not hold up an event loop. Its outcome is what it returns."""

    function: Callable[[], Any]


Step = Call | Pause | Work
Steps = Generator[Step, Any, Result]


def work(function: Callable[[], Result]) -> Steps[Result]:
    result: Result = yield Work(function)
    return result


class RunningOperation(Generic[Result]):
    """An operation under way. After each step, its client sets `outcome` or `failure`."""

    result: Result

    def __init__(self, steps: Steps[Result]) -> None:
        self._steps = steps
        self.outcome: Any = None
        self.failure: BaseException | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Step:
        failure, self.failure = self.failure, None
        try:
            return self._steps.send(self.outcome) if failure is None else self._steps.throw(failure)
        except StopIteration as finished:
            self.result = finished.value
            raise


class operation(Generic[Parameters, Result]):
    """Makes a generator a plain method of `Client`, and a coroutine of `AsyncClient`."""

    def __init__(self, steps: Callable[Concatenate[Any, Parameters], Steps[Result]]) -> None:
        @wraps(steps)
        def run(client: Any, /, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Any:
            return client._run(steps(client, *args, **kwargs))

        self._run = run
        self.__doc__ = steps.__doc__

    # A type checker tells the clients apart by whether they take `with` or `async with`.
    @overload
    def __get__(self, client: None, owner: type) -> Self: ...
    @overload
    def __get__(
        self, client: AbstractContextManager[Any], owner: type
    ) -> Callable[Parameters, Result]: ...
    @overload
    def __get__(
        self, client: AbstractAsyncContextManager[Any], owner: type
    ) -> Callable[Parameters, Coroutine[Any, Any, Result]]: ...
    def __get__(self, client: object, owner: type) -> Any:
        return self._run if client is None else MethodType(self._run, client)
