"""Files to records: running text, tables and TFRecords."""
