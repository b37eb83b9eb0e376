"""The penalty in plain LightningModules that are not image classifiers."""

import torch
from lightning.pytorch import LightningModule
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from lightning_robust.callbacks import DriftEvaluation
from lightning_robust.nuisance import PairEstimator, SequenceEstimator
from lightning_robust.penalties import MatchingPenalty
from tests.matching.oracles import planted
from tests.support import quiet_trainer


class Plain(LightningModule):
    def __init__(self, encoder, head, loss, penalty):
        super().__init__()
        self.encoder, self.head, self.loss, self.penalty = encoder, head, loss, penalty

    def forward(self, inputs):
        return self.head(self.encoder(inputs))

    def training_step(self, batch):
        inputs, target = batch
        return self.loss(self(inputs), target) + self.penalty(self.encoder, inputs)

    def test_step(self, batch):
        self.log("test/loss", self.loss(self(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.Adam([weight for weight in self.parameters() if weight.requires_grad], 0.02)


def test_regression_on_sequences_survives_stronger_jitter():
    basis = planted(6, 6)

    def sequences(jitter):
        content = torch.randn(256, 1, 4)
        frames = torch.cat([content.expand(-1, 5, -1), jitter * torch.randn(256, 5, 2)], 2) @ basis.T
        return DataLoader(TensorDataset(frames, content[:, 0, :2].tanh()), 64)

    train, test, scores = sequences(0.1), sequences(3.0), []
    # Successive frames show the jitter's directions; deployment has far more of it.
    covariance = 100 * SequenceEstimator().estimate(train)
    for weight in (0.0, 0.3):
        torch.manual_seed(0)
        encoder = nn.Sequential(nn.Flatten(), nn.Linear(30, 16), nn.Tanh())
        module = Plain(
            encoder, nn.Linear(16, 2), F.mse_loss, MatchingPenalty(covariance, weight, broadcast="independent")
        )
        trainer = quiet_trainer(max_epochs=20, callbacks=[DriftEvaluation()])
        trainer.fit(module, train)
        scores += trainer.test(module, test, verbose=False)
    assert covariance.rank == 2
    assert scores[1]["test/loss"] < scores[0]["test/loss"] / 5
    assert scores[1]["test/tdi"] > 0


def test_a_hugging_face_encoder_ignores_style_at_its_embeddings():
    from transformers import BertConfig, BertModel

    class Pooled(nn.Module):
        def __init__(self):
            super().__init__()
            sizes = {"vocab_size": 16, "hidden_size": 16, "intermediate_size": 16, "max_position_embeddings": 6}
            self.bert = BertModel(BertConfig(num_hidden_layers=1, num_attention_heads=2, **sizes))
            # Tokens 8 to 15 are tokens 0 to 7 in another style, which moves their embeddings in a plane.
            plain = torch.randn(8, 16)
            self.words = self.bert.embeddings.word_embeddings.requires_grad_(False)
            self.words.weight.copy_(torch.cat([plain, plain + 8 * torch.randn(8, 2) @ planted(16, 2).T]))

        def forward(self, tokens):
            return self.bert(input_ids=tokens).last_hidden_state.mean(1)

    target = torch.arange(128) % 2
    tokens, errors = 4 * target[:, None] + torch.randint(4, (128, 6)), []
    for weight in (0.0, 0.3):
        torch.manual_seed(0)
        encoder = Pooled()
        covariance = PairEstimator().estimate([(tokens.flatten(), tokens.flatten() + 8)], encode=encoder.words)
        penalty = MatchingPenalty(
            covariance, weight, inject_at="bert.embeddings.word_embeddings", broadcast="independent"
        )
        module = Plain(encoder, nn.Linear(16, 2), F.cross_entropy, penalty)
        quiet_trainer(max_epochs=25).fit(module, DataLoader(TensorDataset(tokens, target), 64))
        module.eval()
        assert (module(tokens).argmax(1) == target).all()
        errors.append((encoder(tokens + 8) - encoder(tokens)).square().sum() / encoder(tokens).var(0).sum())
    assert covariance.rank == 2
    assert errors[1] < errors[0] / 10
    exact = MatchingPenalty(covariance, exact=True, inject_at="embeddings.word_embeddings", broadcast="shared")
    assert exact(encoder.bert, {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}) > 0
