"""Ray replicas and ranks, on hosts that are network namespaces."""
