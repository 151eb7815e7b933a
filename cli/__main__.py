"""`python -m runfold.cli`, for where the `runfold` script is not on PATH."""

from runfold.cli.main import main

main()
