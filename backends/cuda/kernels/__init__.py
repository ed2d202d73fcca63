"""One module for each kernel family: its `Support`, its choice of config and its launch."""
