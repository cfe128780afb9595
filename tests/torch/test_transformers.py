"""Hugging Face's models, on batches of uneven length."""

import peft
import pytest
import torch
import transformers
from conftest import assert_follows_pytorch, assert_same_state

SIZES = [(4, 9), (4, 14), (3, 5), (1, 11), (4, 9)]
SMALL = {
    "vocab_size": 50,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


def tokens(rows, length):
    lengths = torch.randint(2, length + 1, (rows, 1))
    mask = (torch.arange(length) < lengths).long()
    return {"input_ids": torch.randint(1, 50, (rows, length)) * mask, "attention_mask": mask}


def own_loss(module, batch):
    return module(**batch).loss


def test_a_bert_classifier():
    config = transformers.BertConfig(**SMALL, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    module = transformers.BertForSequenceClassification(config).train()
    batches = [tokens(*size) | {"labels": torch.randint(2, size[:1])} for size in SIZES]
    trainer = assert_follows_pytorch(
        module, list(map(transformers.BatchEncoding, batches)), own_loss
    )
    module.save_pretrained("tuned")
    saved = transformers.AutoModelForSequenceClassification.from_pretrained("tuned")
    assert_same_state(saved, module)
    right = saved(**batches[1])
    evaluation = trainer.evaluate(batches[1])
    assert evaluation.loss == pytest.approx(right.loss.item(), rel=1e-4)
    assert evaluation.accuracy == (right.logits.argmax(1) == batches[1]["labels"]).float().mean()


def test_a_llama_with_lora_and_a_tied_head():
    config = transformers.LlamaConfig(**SMALL, num_key_value_heads=1, tie_word_embeddings=True)
    lora = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    module = peft.get_peft_model(transformers.LlamaForCausalLM(config), lora).train()
    module.get_input_embeddings().requires_grad_(True)
    module.gradient_checkpointing_enable()
    batches = [tokens(*size) for size in SIZES]
    batches[1] = {name: x.flip(1) for name, x in batches[1].items()}  # Padded on the left.
    for batch in batches:
        batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    trainer = assert_follows_pytorch(module, batches, own_loss)
    assert len(trainer.parameters) == 5
