"""apex's fused classes, with stand-in packages that have the real layout and signatures."""

import sys

import pytest
import torch

from hvtrain import InputError
from hvtrain.amp.fused import fused_class, which_apex
from hvtrain.uniter.commands.train import train
from hvtrain.uniter.config.architecture import load_architecture
from hvtrain.uniter.optim import build_optimizer
from tests.toys import assert_identical
from tests.uniter.small_data import ARCHITECTURE, dump, options_of, task_of, write_all

FUSED_ADAM = """
import torch

class FusedAdam(torch.optim.Adam):
    def __init__(self, params, lr=1e-3, bias_correction=True, betas=(0.9, 0.999), eps=1e-8,
                 adam_w_mode=True, weight_decay=0.0):
        super().__init__(params, lr, betas, eps, weight_decay, decoupled_weight_decay=adam_w_mode)

    def zero_grad(self):
        super().zero_grad()
"""
FUSED_LAYER_NORM = """
import torch

class FusedLayerNorm(torch.nn.Module):
    def __init__(self, normalized_shape, eps=1e-5):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(normalized_shape))
        self.bias = torch.nn.Parameter(torch.zeros(normalized_shape))
        self.eps = eps

    def forward(self, x):
        return torch.layer_norm(x, self.weight.shape, self.weight, self.bias, self.eps)
"""
NVIDIA = {
    "apex/__init__.py": "",
    "apex/optimizers/__init__.py": FUSED_ADAM,
    "apex/normalization/__init__.py": FUSED_LAYER_NORM,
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


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    write_all(folder := tmp_path_factory.mktemp("data"))
    dump(folder / "fused.json", ARCHITECTURE | {"fused_layer_norm": True})
    return folder


def test_uniter_refuses_what_apex_cannot_do_before_it_opens_any_data(install, data):
    refusals = {
        "FusedAdam needs NVIDIA's apex.*remove fused_optimizer": {},
        "no Adamax": {"optim": "adamax"},
        "pipeline_executor process": {"pipeline_stages": 2},
    }
    for remedy, flags in refusals.items():
        with pytest.raises(InputError, match=remedy):
            options_of(data, "vqa", fused_optimizer=True, **flags)
    with pytest.raises(InputError, match=r"fused\.json: .*FusedLayerNorm needs NVIDIA's apex"):
        load_architecture(str(data / "fused.json"))


@pytest.mark.parametrize("optim", ["adam", "adamw"])
def test_uniter_uses_the_fused_classes_when_asked(install, data, optim):
    install(NVIDIA | EXTENSIONS)
    flags = {"model_config": str(data / "fused.json"), "fused_optimizer": True, "optim": optim}
    task = task_of(data, "pretrain", **flags)
    model = task.build_model()
    norms = {type(m).__name__ for m in model.modules() if "LayerNorm" in type(m).__name__}
    assert norms == {"FusedLayerNorm"}
    optimizer = build_optimizer(model.named_parameters(), task.options, 1)
    assert type(optimizer).__name__ == "FusedAdam"
    assert optimizer.defaults["decoupled_weight_decay"] == (optim == "adamw")


def test_a_fused_run_leaves_the_same_weights_and_needs_no_apex_afterwards(install, data, tmp_path):
    install(NVIDIA | EXTENSIONS)
    fused = {"model_config": str(data / "fused.json"), "fused_optimizer": True}
    for name, flags in {"plain": {}, "fused": fused}.items():
        train(options_of(data, "vqa", optim="adam", output_dir=str(tmp_path / name), **flags))
    assert_identical(*map(torch.load, tmp_path.glob("*/ckpt/model_step_3.pt")))
    assert not load_architecture(str(tmp_path / "fused/log/model.json")).fused_layer_norm
