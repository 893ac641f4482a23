"""The bugs that raise nothing. Each is a `Feature` with a `warning`."""
