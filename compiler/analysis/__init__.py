"""What running a graph does: its effects, its devices, and what is wrong with it."""
