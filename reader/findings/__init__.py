"""What is wrong with a run, its workers or its server. Pure: facts come from `sources`."""
