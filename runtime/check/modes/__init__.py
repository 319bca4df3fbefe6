"""The check of the other modes, and of `--per-example`."""
