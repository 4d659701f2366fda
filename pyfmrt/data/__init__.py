"""Sources of rows: files, tables, and the generated ad log."""
