import pytest
import torch
import transformers

from mixprec._ops import recording

pytestmark = pytest.mark.usefixtures("accelerated")


def new_trainer(folder):
    torch.manual_seed(0)
    config = transformers.DistilBertConfig(
        vocab_size=50, dim=16, n_layers=1, n_heads=2, hidden_dim=32
    )
    rows = [{"input_ids": text, "labels": int(text[0]) % 2} for text in torch.randint(50, (32, 6))]
    options = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        bf16=True,
        max_steps=4,
        save_steps=2,
        learning_rate=1e-2,
        disable_tqdm=True,
    )
    model = transformers.DistilBertForSequenceClassification(config)
    return transformers.Trainer(model, options, train_dataset=rows)


def test_trainer_in_bf16_saves_and_resumes(tmp_path):
    straight, resumed = new_trainer(tmp_path / "straight"), new_trainer(tmp_path / "resumed")
    with recording() as all_steps:
        straight.train()
    assert not torch.equal(resumed.model.classifier.weight, straight.model.classifier.weight)
    with recording() as last_steps:
        resumed.train(resume_from_checkpoint=str(tmp_path / "straight" / "checkpoint-2"))
    assert len(all_steps) == 2 * len(last_steps) > 0
    torch.testing.assert_close(
        resumed.model.state_dict(), straight.model.state_dict(), rtol=0, atol=0
    )
