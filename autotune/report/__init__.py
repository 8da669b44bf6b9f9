"""Everything that people read: progress, summaries and files."""
