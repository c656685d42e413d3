"""The modes of the command, and what turns a config into a run."""
