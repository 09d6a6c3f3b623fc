"""Error responses: JSON with a top-level `error`, and the invalid `field`."""

from typing import TypeVar

from pydantic import BaseModel, ValidationError
from pydantic.config import ExtraValues

Model = TypeVar("Model", bound=BaseModel)

MAX_VALUES = 2**20


# The class name is published as a schema name in OpenAPI.
class RefusalBody(BaseModel, frozen=True):
    error: str
    field: str | None = None


class HttpError(Exception):
    def __init__(self, status: int, problem: str, *, field: str | None = None) -> None:
        super().__init__(f"{field}: {problem}" if field else problem)
        self.status, self.problem, self.field = status, problem, field

    @classmethod
    def from_validation_error(cls, validation_error: ValidationError) -> "HttpError":
        error = validation_error.errors(include_url=False, include_input=False, include_context=False)[0]
        path = "".join(f"[{part}]" if isinstance(part, int) else f".{part[:64]}" for part in error["loc"])
        return cls(400, error["msg"].removeprefix("Value error, "), field=path.lstrip(".") or "body")

    def prefix_field(self, parent: str) -> "HttpError":
        """Return this error with its field nested under `parent`."""
        field = f"{parent}.{self.field}" if self.field not in (None, "body") else parent
        return HttpError(self.status, self.problem, field=field)


def parse_json(model: type[Model], body: bytes | bytearray, *, extra: ExtraValues | None = None) -> Model:
    """Parse `body` as `model`, or raise `HttpError`. `extra` overrides the handling of unknown fields."""
    # The parser builds the whole tree before a model sees it, at many times the size of a dense body.
    if len(body) > MAX_VALUES and sum(map(body.count, b",[{")) > MAX_VALUES:
        raise HttpError(413, f"holds more than {MAX_VALUES} values", field="body")
    if not body:
        raise HttpError(400, "is empty", field="body")
    try:
        return model.model_validate_json(body.decode().removeprefix("\ufeff"), extra=extra)
    except UnicodeDecodeError:
        raise HttpError(400, "is not UTF-8 text", field="body") from None
    except ValidationError as validation_error:
        raise HttpError.from_validation_error(validation_error) from None
