"""One check a file. A module here that defines `CHECK` runs under `Trainer` and `watch`."""
