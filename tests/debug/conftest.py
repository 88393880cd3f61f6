import pytest

from support.ide import PROMPT, talkative_bundle
from support.sshd import sshd


@pytest.fixture(scope="module")
def bundle(tmp_path_factory, tiny):
    return talkative_bundle(tmp_path_factory.mktemp("server").resolve() / "bundle", tiny())


@pytest.fixture(scope="module")
def box(tmp_path_factory):
    with sshd(tmp_path_factory.mktemp("sshd")) as running:
        yield running


@pytest.fixture(scope="session")
def expected(oracle):
    return oracle.text(PROMPT, 6)
