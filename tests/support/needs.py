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


class _Torch:
    """torch, or a skip at its first use: CI also runs on Pythons that it has no build for."""

    def __getattr__(self, name):
        if name.startswith("_"):  # pytest looks at everything in a test's module.
            raise AttributeError(name)
        return getattr(pytest.importorskip("torch"), name)


torch = _Torch()
