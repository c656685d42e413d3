"""Reports on one run or compares several: an HTML page of curves, samples and configs, or a table."""

from rlhf_jax.report.page import write
from rlhf_jax.report.tables import markdown, table, write_csv

__all__ = ["markdown", "table", "write", "write_csv"]
