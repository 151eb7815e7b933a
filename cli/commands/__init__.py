"""One module for each command, or pair of them. `cli/app.py` lists them."""
