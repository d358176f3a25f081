"""Readers and writers. Other conventions end here."""
