"""What `make test-cuda` says on a machine that lacks its tools."""

import pytest

from tests.cuda.build import find_toolkit


def toolkit_with(folder, version=13000, nvcc=True):
    (folder / "include").mkdir()
    (folder / "include/cuda_runtime_api.h").write_text(f"#define CUDART_VERSION  {version}\n")
    if nvcc:
        (folder / "bin").mkdir()
        (folder / "bin/nvcc").touch()
    return folder


@pytest.fixture(autouse=True)
def tools(tmp_path, monkeypatch):
    folder = tmp_path / "tools"
    folder.mkdir()
    for name in ("g++", "nm", "readelf"):
        (folder / name).touch(mode=0o755)
    monkeypatch.setenv("PATH", str(folder))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    return folder


def test_a_whole_toolkit_is_found(tmp_path):
    assert toolkit_with(tmp_path) == find_toolkit()


def test_a_missing_compiler_is_named_with_its_package(tools):
    (tools / "g++").unlink()
    with pytest.raises(SystemExit, match=r"needs g\+\+.*build-essential"):
        find_toolkit()


def test_a_missing_header_is_named_with_its_package():
    with pytest.raises(SystemExit, match=r"cuda_runtime_api\.h.*CUDA 13 toolkit.*CUDA_HOME"):
        find_toolkit()


@pytest.mark.parametrize(
    ("flaw", "message"), [({"nvcc": False}, "bin/nvcc"), ({"version": 12080}, "is not CUDA 13")]
)
def test_a_toolkit_that_will_not_do_is_refused(flaw, message, tmp_path):
    toolkit_with(tmp_path, **flaw)
    with pytest.raises(SystemExit, match=message):
        find_toolkit()
