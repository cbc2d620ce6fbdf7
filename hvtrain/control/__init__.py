"""What goes on beside the collectives: the line, the watchdog, and requests to stop."""
