"""Turns a config into a run, and implements training and the other modes of the command."""
