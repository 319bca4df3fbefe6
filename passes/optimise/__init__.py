"""Local rewrites of the nodes that the compiler added."""
