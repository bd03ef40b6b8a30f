"""Sampling from a causal model, and scoring what it writes."""
