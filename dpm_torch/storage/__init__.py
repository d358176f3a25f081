"""The folders that jobs write."""
