"""The contracts of the ops: each validates its arguments, then hands them to a backend."""
