"""The options and help panels that several commands share."""

from typing import Annotated

from typer import Option

DEVELOPMENT_PANEL, SERVICES_PANEL, QUERY_PANEL, CONTROL_PANEL = "Try it", "Run it", "Ask", "Act"

Json = Annotated[bool, Option("--json", help="Print one JSON document.")]
Yes = Annotated[bool, Option("--yes", "-y", help="Do not ask first.")]
