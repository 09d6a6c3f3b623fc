"""The transactions that a journal had signed before it was rolled back."""


class LostTransactions:
    def __init__(self):
        self._signed, self._lost = set(), set()
        """Pairs of a tag and a slot."""

    def on_stored(self, tag, slot):
        self._signed.add((tag, slot))
        self._lost.discard((tag, slot))

    def roll_back(self, kept):
        self._lost = self._signed - kept

    def get_signed_slots(self, tag):
        return [slot for signed_tag, slot in self._signed if signed_tag == tag]

    def get_slots(self, tag):
        """Return the slots at which `tag` was signed, and which the journal now lacks."""
        return [slot for lost_tag, slot in self._lost if lost_tag == tag]
