"""KV caches: bookkeeping and bytes. A cache plans a forward and never runs one."""
