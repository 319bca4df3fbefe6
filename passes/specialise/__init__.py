"""Skips the work that a job's loss and data do not need. Each pass states what it must first prove."""
