"""What all passes share: the stages' results, shape inference and inlining."""
