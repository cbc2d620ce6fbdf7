"""UNITER on hvtrain. docs/uniter.md describes the commands and the database writers."""
