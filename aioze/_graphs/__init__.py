"""Graphs: commands that are recorded once and replayed often."""
