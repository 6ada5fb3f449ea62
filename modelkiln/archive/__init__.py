"""What an upload is, read without running it."""
