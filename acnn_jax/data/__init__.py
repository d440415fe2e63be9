"""Reading files, and turning random-access sources into batches."""
