"""Negative-binomial regression for every gene."""
