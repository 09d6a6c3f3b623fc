"""The executor's typed client, and its outcomes."""

from surefill_executor.interface.client import *  # noqa: F403
