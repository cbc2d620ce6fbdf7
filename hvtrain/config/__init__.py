"""What the configs of UNITER and of a fine-tune share: types, flags and keys. No torch here."""
