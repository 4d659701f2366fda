"""Keys to slots, and the memory that weights live in."""
