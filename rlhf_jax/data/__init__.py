"""Reads data files and turns them into batches of token ids."""
