"""Reading recordings in any format as mono samples."""
