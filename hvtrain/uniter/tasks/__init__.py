"""One module for each task, all behind `base.Task`."""
