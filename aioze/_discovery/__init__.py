"""Finds drivers and their devices, and picks one for a selector."""
