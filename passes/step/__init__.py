"""The optimizer's update, and the state that it carries."""
