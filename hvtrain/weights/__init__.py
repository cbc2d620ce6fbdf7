"""What is known of each weight: its place, its copies, its precision, and its earlier value."""
