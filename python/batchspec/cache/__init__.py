"""KV caches. Each plans and runs the forwards of one model."""
