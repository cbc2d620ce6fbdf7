"""Fine-tune a causal language model from a config. docs/finetune.md describes the keys."""
