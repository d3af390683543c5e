"""From planned inputs to logits: one protocol, and its packed, left-padded and native forms."""
