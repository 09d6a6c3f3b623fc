"""The executor's requests, replies and events."""

from surefill_executor.interface.requests import ActionRequest as ActionRequest
from surefill_executor.interface.requests import CallRequest as CallRequest
from surefill_executor.interface.requests import Submission as Submission
from surefill_executor.interface.wire import *  # noqa: F403
