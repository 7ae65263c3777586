"""Starting workers on the hosts of a Ray cluster."""
