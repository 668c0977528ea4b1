"""Graphs as text: printing, parsing and display."""
