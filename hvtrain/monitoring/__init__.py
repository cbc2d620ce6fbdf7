"""What a command shows and keeps of its run: the log, the progress bar and the record."""
