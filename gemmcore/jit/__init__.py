"""What backends that compile at run time share: their sources and the disk cache."""
