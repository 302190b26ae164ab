"""Fitting a draft head to a model that has none."""
