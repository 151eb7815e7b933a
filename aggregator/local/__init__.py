"""The server that commands start when none is named."""
