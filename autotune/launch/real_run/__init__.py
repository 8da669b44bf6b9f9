"""Starting the real run as the shell would, with its watcher beside it."""
