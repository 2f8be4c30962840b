"""A batch on a Ray cluster: one driver, and replicas that each hold the whole model."""
