"""`LLM` and `AsyncLLM`. `longdraft/__init__.py` lists the names that are public."""
