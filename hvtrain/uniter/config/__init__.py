"""Settings: the config file, the flags that override it, and the architecture. No torch here."""
