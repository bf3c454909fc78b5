import pytest
from installed import BUILD, Installed


@pytest.fixture(scope="session")
def installed(tmp_path_factory):
    return Installed(BUILD, tmp_path_factory.mktemp("installed"))
