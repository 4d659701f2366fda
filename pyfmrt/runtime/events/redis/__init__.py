"""Events through a Redis or Valkey stream. docs/reference/runtime-formats.md describes its keys and entries."""
