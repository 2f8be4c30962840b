"""One model split over several hosts, as a pipeline on torch.distributed."""
