"""How a forward runs: eagerly, compiled or from a graph."""
