"""Long generations from GGUF models. Speed settings never change the text."""
