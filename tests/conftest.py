import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    from tests.support.models import tiny_checkpoint

    return tiny_checkpoint(tmp_path_factory.mktemp("tiny-llama"))
