from tests.validate.conftest import job  # noqa: F401
