"""Reads tables, turns their columns into labels, and encodes the rest as vectors. The sources build on it."""
