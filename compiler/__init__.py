"""What passes and rules are built from: files, graphs, shapes, the builder and reverse-mode autodiff."""
