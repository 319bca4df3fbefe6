"""One file a pass; `pipeline` lists them in order."""
