"""The callbacks and save_pretrained, through the real libraries."""

import copy
import pickle

import lightning
import pytest
import torch
import transformers
from lightning.pytorch import callbacks
from torch import nn, optim

import mixprec
from mixprec._accelerate import switch
from mixprec._ops import recording
from optim.common import mlp
from support.same import assert_same, cloned_state

pytestmark = pytest.mark.filterwarnings("ignore:.*(workers|pin_memory|LeafSpec|not empty)")


@pytest.fixture(autouse=True)
def _undo_accelerate(monkeypatch):
    monkeypatch.setattr(switch, "stock_is_native", lambda dtype: False)
    before = set(switch._active)
    yield
    for acceleration in switch._active - before:
        acceleration.undo()


def llama(dtype=torch.float32):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=32, num_hidden_layers=1, tie_word_embeddings=True, **sizes
    )
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def trainer_for(model, folder, **changes):
    ids = torch.randint(32, (16, 6), generator=torch.Generator().manual_seed(0))
    arguments = {
        "bf16": True,
        "use_cpu": True,
        "max_steps": 4,
        "save_steps": 2,
        "learning_rate": 1e-5,
        "max_grad_norm": 0.1,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "disable_tqdm": True,
    }
    used = changes.pop("callbacks", [mixprec.master_weights_callback("transformers")])
    return transformers.Trainer(
        model,
        transformers.TrainingArguments(folder, **arguments | changes),
        train_dataset=[{"input_ids": row, "labels": row} for row in ids],
        callbacks=used,
    )


def assert_moved_alike(model, reference, start):
    moves = [
        torch.cat([(cloned_state(x)[key] - start[key]).flatten() for key in start])
        for x in (model, reference)
    ]
    assert (moves[0] - moves[1]).norm() < 0.1 * moves[1].norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_transformers_trains_resumes_and_saves(tmp_path, dtype):
    model, resumed, reference = llama(dtype), llama(dtype), llama(dtype).float()
    trainer = trainer_for(model, tmp_path)
    with recording() as products:
        trainer.train()
    assert products
    assert set(trainer.optimizer.optimizer.update_paths().values()) == {"fused"}
    trainer_for(reference, tmp_path / "stock", callbacks=[]).train()
    assert_moved_alike(model, reference, cloned_state(llama(dtype)))

    trainer_for(resumed, tmp_path / "resumed").train(str(tmp_path / "checkpoint-2"))
    assert_same(cloned_state(resumed), cloned_state(model))
    trainer.save_model(tmp_path / "end")
    assert_same(cloned_state(type(model).from_pretrained(tmp_path / "end")), cloned_state(model))


def test_transformers_warns_of_a_checkpoint_that_came_too_early(tmp_path):
    trainer_for(llama(), tmp_path).train()
    trainer = trainer_for(llama(torch.bfloat16), tmp_path / "resumed", callbacks=[])
    trainer.add_callback(mixprec.master_weights_callback("transformers"))
    with pytest.warns(UserWarning, match="checkpoint was rounded"):
        trainer.train(str(tmp_path / "checkpoint-2"))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_what_save_pretrained_writes_loads_in_fp32(tmp_path, clone):
    model = llama(torch.bfloat16)
    model.model.embed_tokens.requires_grad_(False)
    mixprec.master_weights(model, optim.SGD(model.parameters()))
    model.model.norm.weight.data.add_(2**-12)
    expected = {key: value.float() for key, value in cloned_state(model.model).items()}
    for index, saved in enumerate([model, model.model, clone(model)]):
        saved.save_pretrained(tmp_path / str(index))
        assert_same(
            cloned_state(transformers.AutoModel.from_pretrained(tmp_path / str(index))), expected
        )
        assert saved.config.architectures == [type(saved).__name__]
        assert saved.dtype == torch.bfloat16
    model.half().save_pretrained(tmp_path / "half")
    assert transformers.AutoConfig.from_pretrained(tmp_path / "half").dtype == torch.float16


class Regression(lightning.LightningModule):
    def __init__(self, dtype=torch.float32):
        super().__init__()
        self.net = mlp().to(dtype)

    def training_step(self, x):
        return nn.functional.mse_loss(self.net(x).float(), x[:, :3])

    validation_step = training_step

    def configure_optimizers(self):
        optimizer = optim.AdamW(self.parameters(), 1e-5)
        return [optimizer], [optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]


def fit(model, *used, epochs=3, path=None, precision="bf16-mixed"):
    x = torch.randn(16, 9, generator=torch.Generator().manual_seed(0))
    trainer = lightning.Trainer(
        precision=precision,
        callbacks=list(used),
        max_epochs=epochs,
        accumulate_grad_batches=2,
        gradient_clip_val=0.1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    loader = torch.utils.data.DataLoader(x, 4)
    trainer.fit(model, loader, loader, ckpt_path=path)
    return trainer


def for_lightning():
    return pickle.loads(pickle.dumps(mixprec.master_weights_callback("lightning")))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_lightning_trains_and_resumes(tmp_path, dtype):
    model, resumed, reference = Regression(dtype), Regression(dtype), Regression(dtype).float()
    with recording() as products:
        trainer = fit(model, for_lightning())
    assert products
    assert trainer.optimizers[0].update_paths()["net.0.weight"] == "fused"
    fit(reference)
    assert_moved_alike(model, reference, cloned_state(Regression(dtype)))

    fit(Regression(dtype), for_lightning(), epochs=1).save_checkpoint(tmp_path / "1.ckpt")
    fit(resumed, for_lightning(), path=tmp_path / "1.ckpt")
    assert_same(cloned_state(resumed), cloned_state(model))


@pytest.mark.parametrize(
    "average",
    [
        lambda: callbacks.EMAWeightAveraging(decay=0.9),
        lambda: callbacks.StochasticWeightAveraging(1e-5, swa_epoch_start=1),
    ],
)
def test_lightning_averages_the_fp32_values(average):
    model, reference = Regression(), Regression()
    fit(model, average(), for_lightning())
    fit(reference, average())
    assert_moved_alike(model, reference, cloned_state(Regression()))


def test_a_trainer_without_autocast_is_refused(tmp_path):
    with pytest.raises(ValueError, match="bf16=True"):
        trainer_for(llama(), tmp_path, bf16=False)
    with pytest.raises(ValueError, match="bf16-mixed"):
        fit(Regression(), for_lightning(), precision="32-true")


def test_bad_arguments_are_named_at_once():
    with pytest.raises(ValueError, match="library"):
        mixprec.master_weights_callback("keras")
    with pytest.raises(TypeError, match="fused"):
        mixprec.master_weights_callback("lightning", fused="yes")
