"""The models on this machine: their list, their names, and their removal."""
