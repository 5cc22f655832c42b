"""Serves the ports of sandboxes to browsers, each preview on a host name of its own."""
