"""The inputs that the check runs on."""
