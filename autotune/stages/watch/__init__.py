"""The watcher of a real run. It judges from outside, and acts only through the Command."""
