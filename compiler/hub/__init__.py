"""Models as they are published: a folder or a repository, with the files that belong to them."""
