"""The passes over our private copy of a model. `passes.py` lists them in order."""
