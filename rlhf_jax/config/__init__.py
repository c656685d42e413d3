"""Configs: the fields and their defaults, loading with overrides, and checks."""

from rlhf_jax.config.fields import base_config
from rlhf_jax.config.recipes import load_config, variant_of

__all__ = ["base_config", "load_config", "variant_of"]
