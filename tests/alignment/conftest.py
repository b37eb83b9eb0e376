from tests.hugging_face.conftest import named  # noqa: F401
