"""Workarounds and schedules for particular runtimes."""
