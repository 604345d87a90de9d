"""The parts of reproduce.py, and what they share."""
