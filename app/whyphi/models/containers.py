"""Finds the kind of table that a model's owner gives it, from the background's own kind."""

from typing import Any

from whyphi.models.adapters import library_of
from whyphi.models.naming import as_label
from whyphi.models.source import Hints
from whyphi.schemas.errors import invalid_field
from whyphi.schemas.signature import Signature
from whyphi.tables.containers import as_pandas, is_pandas
from whyphi.tables.table import Table, as_table, column_name, from_column, is_documents


def background_table(fitted: Any, background: Any) -> Table:
    """As `as_table`. A flat run of texts is one row, unless it is a column of documents."""
    flat = as_pandas(background)
    if not is_documents(flat):
        return as_table(background)
    # A row that was taken from a frame is labelled by the features' names.
    is_column = is_pandas(flat, "Series") and flat.index.inferred_type not in ("string", "mixed")
    return from_column(flat) if is_column or _reads_documents(fitted) else as_table(flat)


def with_container(signature: Signature, fitted: Any, hints: Hints) -> Signature:
    """The signature, with the kind of table to rebuild rows in, and what sparse rows mean."""
    table, library = hints.background, library_of(fitted)
    if table is None:
        return signature
    has_own_code, has_xgboost = library == "function", library == "xgboost"
    is_xgboost = has_xgboost
    if library == "scikit_learn":
        from whyphi.models.adapters.scikit_learn import structure

        has_own_code = structure.has_user_code(fitted)
        has_xgboost = any(library_of(part) == "xgboost" for part in structure.everything_in(fitted))
        is_xgboost = [library_of(stage) for stage in structure.stages(fitted)] == ["xgboost"]
    is_sparse, absent = table.container == "sparse", "zero"
    update: dict[str, Any] = {}
    if has_xgboost and is_sparse:
        absent = "every_zero"
        _refuse_stored_zeros(table)
    elif has_xgboost:
        absent = "missing" if is_xgboost else ""
    if has_own_code or (is_sparse and not is_xgboost):
        update["container"] = table.container
    columns: Any = getattr(table.original, "columns", None)
    if has_own_code and is_pandas(columns, "MultiIndex"):
        labels = {column_name(label): tuple(map(as_label, label)) for label in columns}
        if all(feature.name in labels for feature in signature.features):
            update["column_labels"] = {each.name: labels[each.name] for each in signature.features}
    features = (each.model_copy(update={"absent": absent or None}) for each in signature.features)
    return signature.model_copy(update={**update, "features": tuple(features)})


def _refuse_stored_zeros(table: Table) -> None:
    if table.native is not None and not table.native.tocoo().data.all():
        raise invalid_field(
            "background",
            "The sparse matrix stores zeros, which XGBoost tells from absent entries. Call "
            "`eliminate_zeros()` if the model's own rows have none, or else pass dense tables "
            "with NaN for the absent entries.",
        )


def _reads_documents(fitted: Any) -> bool:
    if library_of(fitted) != "scikit_learn":
        return False
    from whyphi.models.adapters.scikit_learn import structure

    stages = structure.stages(fitted)
    return bool(stages) and structure.kind(stages[0]) in structure.VECTORIZERS
