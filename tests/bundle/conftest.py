import pytest

from support.bundles import make_bundle


@pytest.fixture(autouse=True)
def _own_cache(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("TANDEM_CACHE", str(tmp_path_factory.getbasetemp() / "tandem-cache"))


@pytest.fixture
def bundle(tmp_path, tiny):
    return make_bundle(tmp_path / "my bundle", tiny())
