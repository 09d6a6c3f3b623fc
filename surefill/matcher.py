"""The matcher's typed client, its requests and replies, and amounts as text."""

from surefill_matcher.domain.amounts import from_text, to_text
from surefill_matcher.interface import wire
from surefill_matcher.interface.client import MatcherClient, Refused, Unknown

__all__ = ["MatcherClient", "Refused", "Unknown", "from_text", "to_text", "wire"]
