"""What a weight type or a cache type costs in quality."""
