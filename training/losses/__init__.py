"""The built-in losses, and their targets and masks."""
