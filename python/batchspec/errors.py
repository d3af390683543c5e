class UnsupportedModelError(ValueError):
    """The model cannot be decoded correctly as asked. The message gives the reason."""
