"""Small transformers models of each kind, with padded batches whose shapes change."""

import torch
import transformers
from torch import nn

import hvtrain
from hvtrain.job import current_job
from tests.toys import assert_close

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

WORDS = 40
ENCODER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 4}
ENCODER |= {"num_attention_heads": 2, "initializer_range": 0.2}
DECODER = ENCODER | {"vocab_size": WORDS, "num_key_value_heads": 1}
STEADY = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def tokens(seed, rows=6, length=None):
    generator, length = torch.Generator().manual_seed(seed), length or 5 + seed % 4
    ids = torch.randint(3, WORDS, (rows, length), generator=generator)
    mask = torch.arange(length) < torch.randint(2, length + 1, (rows, 1), generator=generator)
    labels = ids.masked_fill(~mask, -100)
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}


def masked_tokens(seed):
    batch = tokens(seed)
    batch["labels"][:2] = batch["labels"][:, 0] = -100  # so one micro-batch has no label at all
    return batch


def pairs(seed):
    return tokens(seed) | {"labels": tokens(seed + 1)["labels"]}


def sentences(seed):
    return tokens(seed) | {"labels": torch.tensor([0, 1, -100, 1, 1, 0])}


def pictures(seed):
    pixels = torch.randn(6, 3, 8, 8, generator=torch.Generator().manual_seed(seed))
    return {"pixel_values": pixels, "labels": torch.arange(6) % 2}


def _build(name, **config):
    torch.manual_seed(0)
    kind = getattr(transformers, name)
    return kind(kind.config_class(**config)).train()


def gpt2():
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    return _build("GPT2LMHeadModel", vocab_size=WORDS, n_embd=16, n_layer=4, n_head=2, **rates)


def llama(**config):
    return _build("LlamaForCausalLM", **DECODER, **config)


def checkpointed_llama():
    (model := llama()).gradient_checkpointing_enable()
    return model


def mixtral(**config):
    return _build("MixtralForCausalLM", **DECODER, num_local_experts=3, **config)


def bert(head="BertForMaskedLM"):
    return _build(head, vocab_size=WORDS, **ENCODER, **STEADY)


ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"] * 2, "pad_token_id": 0}


def gemma3():
    return _build("Gemma3ForCausalLM", **DECODER, **ALTERNATING, head_dim=8, sliding_window=4)


def modernbert():
    special = dict.fromkeys(("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 1)
    return _build("ModernBertForMaskedLM", vocab_size=WORDS, **ENCODER, **ALTERNATING, **special)


def bart():
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 24}
    both = {f"{half}_{key}": n for half in ("encoder", "decoder") for key, n in sizes.items()}
    rest = {"vocab_size": WORDS, "max_position_embeddings": 16, "dropout": 0.0}
    return _build("BartForConditionalGeneration", d_model=16, **both, **rest)


IMAGE_TOKEN = WORDS - 1
VISION = ENCODER | {"image_size": 8, "patch_size": 4, "num_hidden_layers": 2}


def illustrated(seed):
    """Each example has one picture, which takes the place of four tokens."""
    batch = tokens(seed, length=9)
    batch["input_ids"].clamp_(max=IMAGE_TOKEN - 1)[:, 1:5] = IMAGE_TOKEN
    batch["attention_mask"][:, :5] = 1
    return batch | {"pixel_values": pictures(seed)["pixel_values"]}


def illustrated_and_marked(seed):
    batch = illustrated(seed)
    return batch | {"token_type_ids": (batch["input_ids"] == IMAGE_TOKEN).long()}


def llava():
    vision = transformers.CLIPVisionConfig(**VISION)
    parts = {"vision_config": vision, "text_config": transformers.LlamaConfig(**DECODER)}
    return _build("LlavaForConditionalGeneration", **parts, image_token_id=IMAGE_TOKEN)


def gemma3_with_vision():
    text = DECODER | ALTERNATING | {"head_dim": 8, "sliding_window": 4}
    image = {"mm_tokens_per_image": 4, "image_token_index": IMAGE_TOKEN}
    model = _build(
        "Gemma3ForConditionalGeneration", text_config=text, vision_config=VISION, **image
    )
    nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.2)
    return model


def t5():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2}
    rest = {"vocab_size": WORDS, "decoder_start_token_id": 0, "dropout_rate": 0.0}
    return _build("T5ForConditionalGeneration", **sizes, **rest)


def wav2vec2():
    front = {"conv_dim": (8, 8), "conv_stride": (5, 4), "conv_kernel": (10, 4)}
    positions = {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    return _build("Wav2Vec2ForCTC", **ENCODER, **front, **positions, do_stable_layer_norm=True)


def vit():
    return _build("ViTForImageClassification", image_size=8, patch_size=4, **ENCODER)


ZOO = {
    "gpt2": (gpt2, tokens),
    "llama": (llama, tokens),
    "checkpointed llama": (checkpointed_llama, tokens),
    "masked bert": (bert, masked_tokens),
    "classifying bert": (lambda: bert("BertForSequenceClassification"), sentences),
    "t5": (t5, pairs),
    "vit": (vit, pictures),
}


def joined(batches):
    """The replicas' batches as one, padded."""

    def join(key, parts):
        if parts[0].dim() != 2:
            return torch.cat(parts)
        rows = [row for part in parts for row in part]
        return nn.utils.rnn.pad_sequence(rows, True, -100 if key == "labels" else 0)

    return {key: join(key, [batch[key] for batch in batches]) for key in batches[0]}


def assert_follows_a_plain_loop(plain, pipe, batch_of, steps=2, tolerance=2e-5):
    """With the model's own loss, against each step's whole batch in one call."""
    job, expected = current_job(), dict(plain.named_parameters())
    optimizer = torch.optim.SGD(plain.parameters(), 0.05)
    trainer = hvtrain.Trainer(pipe, torch.optim.SGD(pipe.parameters(), 0.05))
    for step in range(steps):
        batches = [batch_of(3 * step + replica) for replica in range(job.replicas)]
        optimizer.zero_grad()
        (loss := plain(**joined(batches)).loss).backward()
        optimizer.step()
        found = trainer.step(transformers.BatchEncoding(batches[job.replica])).loss
        assert_close(found, loss.item(), "loss", tolerance)
        for name, parameter in pipe.named_parameters():
            assert_close(parameter.grad, expected[name].grad, name, tolerance)
    return trainer
