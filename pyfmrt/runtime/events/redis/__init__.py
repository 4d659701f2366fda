"""Events through a Redis or Valkey stream. docs/runtime-formats.md describes its keys and entries."""
