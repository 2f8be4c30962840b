"""Drafters guess the next tokens. A wrong guess costs time and nothing else."""
