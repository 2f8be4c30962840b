"""Models with random weights, in tiny and in real sizes."""
