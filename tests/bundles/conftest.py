from tests.validate.conftest import gpu, job, on_device  # noqa: F401
