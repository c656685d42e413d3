"""Translates a config into the plain objects that the lower tiers take."""
