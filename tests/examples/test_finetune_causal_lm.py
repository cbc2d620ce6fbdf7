import re
import runpy

import pytest

from hvtrain import InputError
from tests.launch import ROOT, launch

SCRIPT = ROOT / "examples/finetune_causal_lm.py"


@pytest.fixture
def pretrained():
    pytest.importorskip("transformers")
    from huggingface_hub import hf_hub_download

    try:
        return hf_hub_download("distilbert/distilgpt2", "model.safetensors")
    except OSError as error:
        pytest.skip(f"cannot download distilgpt2: {error}")


def test_a_file_that_is_not_text_is_refused(tmp_path):
    pytest.importorskip("transformers")
    (tmp_path / "book.txt").write_bytes("café au lait".encode("cp1252"))
    with pytest.raises(InputError, match=r"book\.txt.*Name a UTF-8 file"):
        runpy.run_path(str(SCRIPT))["read_lines"](tmp_path / "book.txt")


@pytest.mark.exhaustive
@pytest.mark.parametrize("lora", [[], ["--lora", 2]])
def test_it_trains_any_causal_model_across_ranks(lora, pretrained, tmp_path):
    from transformers import AutoModelForCausalLM

    text = tmp_path / "book.txt"
    text.write_text("Purple gradients nibble seven pipelines.\r\n\r\nNo, six.\r\n" * 2, "utf-8-sig")
    flags = [text, "--output_dir", tmp_path / "run", "--model", "distilbert/distilgpt2", *lora]
    flags += ["--stages", 2, "--epochs", 4, "--learning_rate", 5e-3 if lora else 5e-4]
    unchecked = {"HVTRAIN_CHECK_STREAMS": "0"}
    losses = re.findall(r"loss ([\d.]+)", launch("mpi", 2, SCRIPT, *flags, env=unchecked).output)
    assert len(losses) == 4
    assert float(losses[-1]) < float(losses[0]) - 0.5  # more than dropout moves it
    tuned = AutoModelForCausalLM.from_pretrained(tmp_path / "run/model")
    assert any("lora_B" in n and p.any() for n, p in tuned.named_parameters()) == bool(lora)
