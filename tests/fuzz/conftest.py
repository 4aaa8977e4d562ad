from tests.backends.cuda.verifying import verified_passes  # noqa: F401
