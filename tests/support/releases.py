"""An earlier release, out of the repository's history."""

import subprocess
import tarfile
from io import BytesIO

from support.examples import ROOT

FIRST = "99c2263"


def unpack(commit, folder):
    """With `folder` first on Python's path, `import runfold` gives that release."""
    archive = subprocess.check_output(["git", "-C", ROOT, "archive", "--prefix=runfold/", commit])
    with tarfile.open(fileobj=BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    return folder / "runfold"
