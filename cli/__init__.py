"""The command line: commands, reports and exit statuses."""
