"""Which `apex` is installed, with packages laid out as the real ones are."""

import sys

import pytest

from hvtrain import InputError
from hvtrain.amp.fused import fused_class, which_apex

NVIDIA = {
    "apex/__init__.py": "",
    "apex/optimizers/__init__.py": "from torch.optim import AdamW as FusedAdam",
    "apex/normalization/__init__.py": "from torch.nn import LayerNorm as FusedLayerNorm",
}
EXTENSIONS = {"amp_C.py": "", "fused_layer_norm_cuda.py": ""}
WEB_TOOLKIT = {"apex/__init__.py": "import pyramid_that_is_not_installed", "apex/views.py": ""}


@pytest.fixture
def install(tmp_path, monkeypatch):
    if which_apex() != "absent":
        pytest.skip("a real apex is installed")

    def install(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
            (tmp_path / name).write_text(text)
        monkeypatch.syspath_prepend(tmp_path)

    yield install
    for name in list(sys.modules):
        if name.partition(".")[0] in ("apex", "amp_C", "fused_layer_norm_cuda"):
            del sys.modules[name]


@pytest.mark.parametrize(
    ("files", "found", "remedy"),
    [
        ({}, "absent", "not installed"),
        ({"apex/setup.py": ""}, "absent", "not installed"),
        (WEB_TOOLKIT, "unrelated", "pip uninstall apex"),
        (NVIDIA, "nvidia", "CUDA extensions"),
    ],
)
def test_asking_without_a_working_apex_gives_the_remedy(install, files, found, remedy):
    install(files)
    assert which_apex() == found
    with pytest.raises(InputError, match=remedy):
        fused_class("FusedAdam")


def test_nvidias_classes_are_given_when_they_are_there(install):
    install(NVIDIA | EXTENSIONS)
    assert fused_class("FusedAdam") is sys.modules["apex.optimizers"].FusedAdam
    assert fused_class("FusedLayerNorm") is sys.modules["apex.normalization"].FusedLayerNorm
