"""Runs steps on a loaded model, as the model runner does in vLLM."""
