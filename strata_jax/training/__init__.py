"""Fitting a draft head to a model."""
