"""Reading the user's tables, finding the roles of their columns, and writing predictions."""
