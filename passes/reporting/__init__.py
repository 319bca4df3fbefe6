"""What `inspect` and `ops` show, as plain data."""
