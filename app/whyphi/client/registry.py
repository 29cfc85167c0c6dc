"""Models, with their versions, backgrounds, aliases and reasons."""

from collections.abc import Mapping
from typing import Any, Unpack

from whyphi.client.encoding import json_bytes, table_file
from whyphi.client.exchange import route
from whyphi.client.options import BackgroundOptions, ModelOptions, given
from whyphi.client.session import Session, json_call
from whyphi.client.steps import Call, Steps, operation, work
from whyphi.schemas.decisions import DecisionRevision, DecisionRule
from whyphi.schemas.registry import (
    CatalogueRevision,
    ModelList,
    ModelListing,
    ModelVersion,
    RegisteredBackground,
    RegisteredModel,
    Registration,
)
from whyphi.schemas.specs import ReasonCatalogue


class Registry(Session):
    @operation
    def register(
        self,
        name: str,
        model: Any,
        background: Any,
        *,
        description: str,
        **options: Unpack[ModelOptions],
    ) -> Steps[Registration]:
        """Register a new version of a model. `description` says who the background's rows are.

        `model` is a fitted model, the path of a model file, or None with `remote`. A pickle or
        joblib file is opened here and may run code, so name only files that you trust.
        `background` is a DataFrame, a 2-D array, a list of rows or the path of a file.
        """
        from whyphi.client.uploads import registration_parts

        parts = yield from work(
            lambda: registration_parts(name, model, background, description, options)
        )
        return (yield from self._ask(Call("POST", "/models", parts=parts), Registration))

    @operation
    def add_background(
        self,
        model: str,
        name: str,
        rows: Any,
        *,
        description: str,
        version: int | str = "default",
        **options: Unpack[BackgroundOptions],
    ) -> Steps[RegisteredBackground]:
        """Give a version another background, which requests choose by its name."""
        spec = json_bytes({"name": name, "description": description, **given(options)})
        parts = {"spec": spec, "background": (yield from work(lambda: table_file(rows)))}
        call = Call("POST", route("models", model, "versions", version, "backgrounds"), parts=parts)
        return (yield from self._ask(call, RegisteredBackground))

    @operation
    def models(self) -> Steps[list[ModelListing]]:
        return (yield from self._get(ModelList, "/models")).items

    @operation
    def model(self, name: str) -> Steps[RegisteredModel]:
        """A model, with all its versions."""
        return self._get(RegisteredModel, route("models", name))

    @operation
    def version(self, model: str, version: int | str = "default") -> Steps[ModelVersion]:
        """One version, by its number or an alias."""
        return self._get(ModelVersion, route("models", model, "versions", version))

    @operation
    def retire(self, model: str, version: int) -> Steps[None]:
        """The version explains nothing new. Its records still replay."""
        yield from self._send(Call("DELETE", route("models", model, "versions", version)))

    @operation
    def set_alias(
        self,
        model: str,
        alias: str,
        version: int,
        *,
        drop_reasons: bool = False,
        drop_decision: bool = False,
    ) -> Steps[RegisteredModel]:
        """Point an alias at a version. Requests that name no version use the alias `default`.

        A move from a version with a reason catalogue to one without needs `drop_reasons`, and
        likewise `drop_decision` for a decision rule.
        """
        move = {"version": version, "drop_reasons": drop_reasons, "drop_decision": drop_decision}
        call = json_call("PUT", route("models", model, "aliases", alias), move)
        return self._ask(call, RegisteredModel)

    @operation
    def remove_alias(self, model: str, alias: str) -> Steps[None]:
        yield from self._send(Call("DELETE", route("models", model, "aliases", alias)))

    @operation
    def set_reasons(
        self,
        model: str,
        catalogue: ReasonCatalogue | Mapping[str, Any],
        *,
        version: int | str = "default",
    ) -> Steps[CatalogueRevision]:
        """Revise a version's reason catalogue."""
        call = json_call("PUT", route("models", model, "versions", version, "reasons"), catalogue)
        return self._ask(call, CatalogueRevision)

    @operation
    def set_decision(
        self, model: str, rule: DecisionRule | Mapping[str, Any], *, version: int | str = "default"
    ) -> Steps[DecisionRevision]:
        """Revise a version's decision rule."""
        call = json_call("PUT", route("models", model, "versions", version, "decision"), rule)
        return self._ask(call, DecisionRevision)

    @operation
    def describe(self, model: str, *, owner: str, purpose: str) -> Steps[None]:
        """State a model's owner and purpose, for its document."""
        body = {"owner": owner, "purpose": purpose}
        yield from self._send(json_call("PUT", route("models", model, "description"), body))

    @operation
    def document(self, model: str, version: int | str = "default") -> Steps[str]:
        """A printable page about a model and one of its versions, as HTML."""
        call = Call("GET", route("models", model, "versions", version, "document"))
        return (yield from self._send(call)).text

    @operation
    def set_retention(self, model: str, days: int | None) -> Steps[RegisteredModel]:
        """Erase the model's records once they are this old. None keeps them for ever."""
        call = json_call("PUT", route("models", model, "retention"), {"days": days})
        return self._ask(call, RegisteredModel)
