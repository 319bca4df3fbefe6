"""Running a forward graph node by node, and recording it."""
