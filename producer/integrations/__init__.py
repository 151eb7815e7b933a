"""One module for each training framework, imported only when its name is used."""
