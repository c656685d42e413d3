"""Validation: the evaluators, the loop that runs them over a data set, and trivial baselines."""
