"""Batches of arrays: their layouts, masks, sequence packing, microbatches and statistics."""
