"""The OpenAPI document, made from the routes and their pydantic models."""

import inspect
import re
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaMode, models_json_schema

from surefill_infra.http.errors import RefusalBody
from surefill_infra.http.routes import Access, HttpRoute

_REFERENCE = "#/components/schemas/{model}"


class _Generator(GenerateJsonSchema):
    def encode_default(self, dft: Any) -> Any:
        """Bytes travel as hex, and pydantic does not pass a default through its field's serializer."""
        return f"0x{dft.hex()}" if isinstance(dft, bytes) else super().encode_default(dft)


def build_document(service: str, routes: Sequence[HttpRoute]) -> dict[str, Any]:
    models: list[tuple[type[BaseModel], JsonSchemaMode]] = [(RefusalBody, "serialization")]
    models += [(route.body, "validation") for route in routes if route.body]
    models += [(route.query, "validation") for route in routes if route.query]
    models += [
        (route.response_model, "serialization") for route in routes if isinstance(route.response_model, type)
    ]
    references, definitions = models_json_schema(models, ref_template=_REFERENCE, schema_generator=_Generator)

    def content(model: type[BaseModel] | str, mode: JsonSchemaMode = "serialization") -> dict[str, Any]:
        if isinstance(model, str):
            return {model: {}}
        return {"application/json": {"schema": references[model, mode]}}

    paths: dict[str, dict[str, Any]] = {}
    for route in routes:
        if route.response_model is None:
            continue
        operation: dict[str, Any] = {
            "operationId": route.operation_id or route.handler.__name__,
            "description": inspect.getdoc(route.handler) or "",
            "parameters": _describe_parameters(route),
            "responses": {
                str(route.status): {"description": "The answer", "content": content(route.response_model)},
                "default": {"description": "A refusal", "content": content(RefusalBody)},
            },
        }
        if route.body:
            required = any(field.is_required() for field in route.body.model_fields.values())
            operation["requestBody"] = {"required": required, "content": content(route.body, "validation")}
        if route.access is not Access.PUBLIC:
            operation["security"] = [{"token": []}]
        paths.setdefault(route.path, {})[route.method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": f"Surefill {service}", "version": version("surefill")},
        "paths": paths,
        "components": {
            "schemas": definitions["$defs"],
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _describe_parameters(route: HttpRoute) -> list[dict[str, Any]]:
    text = {"type": "string", "minLength": 1}
    query = route.query.model_json_schema(ref_template=_REFERENCE) if route.query else {}
    return [
        *(
            {"name": n, "in": "path", "required": True, "schema": text}
            for n in re.findall(r"{(\w+)}", route.path)
        ),
        *({"name": name, "in": "header", "schema": text} for name in route.headers),
        *(
            {"name": name, "in": "query", "required": name in query.get("required", ()), "schema": schema}
            for name, schema in query.get("properties", {}).items()
        ),
    ]
