"""Private. Settings, and a URL turned into a client."""
