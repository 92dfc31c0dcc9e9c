"""Reading and writing users' files. Nothing here runs code from a file."""
