"""Number formats, quantised matrices and packings."""
