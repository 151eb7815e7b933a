"""Who this process is, and what forks, exits and notebooks do to its Producers."""
