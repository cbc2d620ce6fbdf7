"""From evidence to a report of where training went wrong. Importing this needs no torch."""
