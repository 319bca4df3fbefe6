"""The loss, and the choice of what is differentiated."""
