"""The few SQL constructs that differ between SQLite and PostgreSQL."""

import functools
from collections.abc import Iterable
from typing import Any

import orjson
from sqlalchemy import ARRAY, BigInteger, ColumnElement, Dialect, Integer, Text, TypeDecorator, bindparam
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement
from sqlalchemy.types import TypeEngine

Serial = BigInteger().with_variant(Integer(), "sqlite")
"""A 64-bit primary key, which on SQLite is the row id."""


class Integer256(TypeDecorator[int]):
    """An integer of any width, kept exactly as decimal text. SQL neither sorts nor adds it."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: int | None, dialect: Dialect) -> str | None:
        return None if value is None else str(value)

    def process_result_value(self, value: str | None, dialect: Dialect) -> int | None:
        return None if value is None else int(value)


class _ValueList(TypeDecorator[list[Any]]):
    impl = Text
    cache_ok = True

    def __init__(self, member: TypeEngine[Any]) -> None:
        super().__init__()
        self.member = member

    def load_dialect_impl(self, dialect: Dialect) -> TypeEngine[Any]:
        return Text() if dialect.name == "sqlite" else ARRAY(self.member)

    def process_bind_param(self, value: list[Any] | None, dialect: Dialect) -> Any:
        return orjson.dumps(value).decode() if dialect.name == "sqlite" else value


_get_list_type = functools.cache(_ValueList)


class _InList(FunctionElement[bool]):
    inherit_cache = True


@compiles(_InList)
def _compile_in_list(element: _InList, compiler: SQLCompiler, **options: Any) -> str:
    column, values = (compiler.process(clause, **options) for clause in element.clauses)
    if compiler.dialect.name == "sqlite":
        return f"{column} IN (SELECT value FROM json_each({values}))"
    return f"{column} = ANY({values})"


def is_in_values(column: ColumnElement[Any], values: Iterable[str | int]) -> ColumnElement[bool]:
    """Build `column IN values` with one parameter, so one cached statement takes any number of values."""
    return _InList(column, bindparam(None, list(values), type_=_get_list_type(column.type)))


def is_in_parameter(column: ColumnElement[Any], name: str) -> ColumnElement[bool]:
    """Like `is_in_values()`, for a prebuilt statement that receives the list as the parameter `name`."""
    return _InList(column, bindparam(name, type_=_get_list_type(column.type)))
