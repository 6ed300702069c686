"""The public functions that join several parts: reading, writing, reports and watching."""
