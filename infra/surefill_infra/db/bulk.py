"""Inserts and updates many rows at once, from tuples.

SQLAlchemy compiles the statements and converts the types. Only its dictionary per row is bypassed, which
costs more than the query. On PostgreSQL each column is bound as one array, so one statement covers all rows.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from sqlalchemy import (
    ARRAY,
    ClauseElement,
    ColumnElement,
    Connection,
    Dialect,
    Table,
    bindparam,
    func,
    select,
)


class _CompiledStatement(NamedTuple):
    sql: str
    parameters: list[tuple[str, Callable[[Any], Any] | None]]
    """For each parameter of the statement: its column, and its conversion."""


def insert_many(
    connection: Connection, table: Table, names: tuple[str, ...], rows: Sequence[Sequence[Any]]
) -> None:
    """Insert `rows`. A column that is None in every row is omitted, since sqlite3 binds None slowly."""
    if rows:
        columns = {
            name: values
            for name, values in zip(names, zip(*rows, strict=True), strict=True)
            if values[0] is not None or not _is_constant(values) or not _is_null_by_default(table, name)
        }
        _execute_bulk(connection, table, columns, update=False)


def update_many(
    connection: Connection, table: Table, names: tuple[str, ...], rows: Sequence[Sequence[Any]]
) -> None:
    """Update `rows` by the unique key `names[0]`. For a duplicate key, the last row wins."""
    if latest := {row[0]: row for row in rows}.values():
        _execute_bulk(
            connection, table, dict(zip(names, zip(*latest, strict=True), strict=True)), update=True
        )


def _execute_bulk(
    connection: Connection, table: Table, columns: dict[str, tuple[Any, ...]], *, update: bool
) -> None:
    as_arrays = connection.dialect.name == "postgresql" and len(next(iter(columns.values()))) > 1
    statement = _compile_statement(
        connection.dialect, table, tuple(columns), update=update, as_arrays=as_arrays
    )
    converted = (_convert_values(columns[name], convert) for name, convert in statement.parameters)
    connection.exec_driver_sql(
        statement.sql, tuple(map(list, converted)) if as_arrays else list(zip(*converted, strict=True))
    )


def _convert_values(values: tuple[Any, ...], convert: Callable[[Any], Any] | None) -> Iterable[Any]:
    if convert is None:
        return values
    return [convert(values[0])] * len(values) if _is_constant(values) else map(convert, values)


def _is_constant(values: tuple[Any, ...]) -> bool:
    return all(map(operator.is_, values, itertools.repeat(values[0])))


@functools.cache
def _is_null_by_default(table: Table, name: str) -> bool:
    column = table.c[name]
    return not (column.default or column.server_default or column.type.should_evaluate_none)


@functools.lru_cache(maxsize=512)
def _compile_statement(
    dialect: Dialect, table: Table, names: tuple[str, ...], *, update: bool, as_arrays: bool
) -> _CompiledStatement:
    types = [table.c[name].type for name in names]
    values: Sequence[ColumnElement[Any]]
    if as_arrays:
        arrays = (bindparam(f"p{index}", type_=ARRAY(column_type)) for index, column_type in enumerate(types))
        values = list(func.unnest(*arrays).table_valued(*names).render_derived().c)
    else:
        values = [bindparam(f"p{index}", type_=column_type) for index, column_type in enumerate(types)]
    statement: ClauseElement
    if update:
        changed = dict(zip(names[1:], values[1:], strict=True))
        statement = table.update().where(table.c[names[0]] == values[0]).values(changed)
    elif as_arrays:
        statement = table.insert().from_select(names, select(*values))
    else:
        statement = table.insert().values(dict(zip(names, values, strict=True))).inline()
    compiled = statement.compile(dialect=dialect)
    ordered = [names[int(parameter[1:])] for parameter in compiled.positiontup or ()]
    conversions = (table.c[name].type.dialect_impl(dialect).bind_processor(dialect) for name in ordered)
    return _CompiledStatement(str(compiled), list(zip(ordered, conversions, strict=True)))
