"""From logits and a draft to tokens. Nothing here runs a model."""
