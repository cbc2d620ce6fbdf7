"""The libraries that carry bytes between ranks, behind one small interface."""
