import pytest

from tests.uniter.small_data import write_all


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """The folder of small databases and configs. Its name is as awkward as users' are."""
    root = tmp_path_factory.mktemp("uniter") / "données de l'été [bold]"
    write_all(root)
    return root
