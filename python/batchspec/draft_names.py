"""The drafts that go by a word. Any other string is the name or folder of a model or a head."""

NGRAM, SELF, MTP = DRAFT_NAMES = ("ngram", "self", "mtp")
NOTHING_TO_LOAD = tuple(name for name in DRAFT_NAMES if name != MTP)
