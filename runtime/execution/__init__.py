"""Engines: choosing a back end, capturing steps and guarding them."""
