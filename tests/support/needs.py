"""What a test can't do without."""

import os

import pytest


def need(found, what):
    """Skips a test that lacks something, except in CI, where that must not go unnoticed."""
    if not found:
        if os.environ.get("CI"):
            pytest.fail(f"{what} is not installed")
        pytest.skip(f"{what} is not installed")
    return found
