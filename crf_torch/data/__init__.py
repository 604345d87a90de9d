"""File readers, templates and batches."""
