"""One file a method, each readable as its recipe."""
