"""All that happens before a load: finding the files, choosing the drafter, and planning memory. No torch."""
