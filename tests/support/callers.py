"""How deployed matching engines read a reply of `/execute`."""

import enum
import json
from dataclasses import dataclass

OVERFILL_MARKERS = ("TM_FillLimitCrossed", "0xfea8fa6f")


class CallerAction(enum.Enum):
    FINALIZE = "finalize"
    RELEASE = "release"
    KEEP = "keep"


def decide_caller_action(status, text):
    """Return what a deployed caller does with this reply. The first matching rule applies."""
    if not 200 <= status < 300:
        return CallerAction.FINALIZE if _has_overfill_marker(text) else CallerAction.RELEASE
    body = json.loads(text)
    if error := body.get("error"):
        return CallerAction.FINALIZE if _has_overfill_marker(error) else CallerAction.RELEASE
    if body.get("accepted") or not body.get("tx_hash"):
        return CallerAction.FINALIZE
    return CallerAction.KEEP if body.get("receipt_status") == "timeout" else CallerAction.RELEASE


def _has_overfill_marker(text):
    return any(marker.lower() in text.lower() for marker in OVERFILL_MARKERS)


@dataclass(frozen=True)
class Reply:
    status: int
    text: str
    headers: dict

    @property
    def body(self):
        return json.loads(self.text)

    @property
    def caller_action(self):
        return decide_caller_action(self.status, self.text)

    def __getitem__(self, name):
        return self.body[name]


def check_caller_action(reply):
    """Assert that a deployed caller would take the action that the reply's state requires."""
    state = reply.body.get("state")
    if state == "success":
        expected = CallerAction.FINALIZE
    elif state in ("queued", "held", "pending", "uncertain"):
        expected = CallerAction.KEEP
    else:
        expected = CallerAction.RELEASE
    assert reply.caller_action is expected, (
        f"a deployed caller would {reply.caller_action.value} on {reply.status} {reply.text}"
    )
    return reply
