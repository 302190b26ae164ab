import pytest

from tests.support import shapes


@pytest.fixture(autouse=True, scope="package")
def checked_shapes():
    with shapes.checked():
        yield
