"""Per family, `check(backend, device)` raises if a backend differs from the reference on a small input."""
