"""The records of journals and events, and their bytes."""
