"""Every task, padded text and several views of a record, against a loop over unpadded records."""

import logging

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.data import DataLoader, Dataset

from lightning_robust.privacy import ConstantClipping, PrivateStep, _gradients, clipped_gradients
from lightning_robust.tasks import Task
from lightning_robust.tasks._names import as_task
from tests.privacy.fits import fit, numbered, private
from tests.privacy.oracles import flat
from tests.support import network
from tests.tasks.problems import NAMES, Tokens, pad, problem

pytestmark = pytest.mark.filterwarnings("ignore:.*(is above 1/N|insecure_seed)")
LENGTHS = (3, 19, 8, 9, 2, 17, 12)


def trained(model):
    return [weight for weight in model.parameters() if weight.requires_grad]


def gradient_of(model, loss):
    return flat(torch.autograd.grad(loss.sum(), trained(model), allow_unused=True, materialize_grads=True))


def one_by_one(model, task, samples, collate):
    """Each record's gradient, from a batch of that record alone."""
    task = as_task(task)
    batches = [task.unpack(collate([sample])) for sample in samples]
    return torch.stack([gradient_of(model, task.losses(task.outputs(model, x), y)) for x, y, _ in batches])


def clipped(rows, bound):
    return rows / rows.norm(dim=1, keepdim=True).clamp(min=bound)


def released_sum(model, samples, collate, bound, **options):
    """The sum that one step on all records releases, without noise."""
    loader = DataLoader(samples, len(samples), collate_fn=collate)
    step = PrivateStep(model, loader, noise_multiplier=0, clipping=ConstantClipping(bound), **options)
    for batch in step.batches():
        step.add(batch)
        step.release()
    return flat(weight.grad for weight in trained(model)) * len(samples)


def texts(task="multiclass", lengths=LENGTHS):
    samples = []
    for row, length in enumerate(lengths):
        tokens = torch.randint(2, 6, (2, length) if task == "preference" else (length,))
        labels = torch.tensor(row % 2) if task == "multiclass" else tokens
        samples.append({"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": labels})
    return samples


@pytest.fixture
def fast_only(monkeypatch):
    monkeypatch.setattr(_gradients, "gradients_alone", None)


@pytest.mark.parametrize("name", NAMES)
def test_a_fit_releases_the_sum_of_each_records_own_clipped_gradient(name, fast_only):
    case = problem(name)
    loader = case.loader(len(case.samples))
    rows = one_by_one(case.network, name, case.samples, loader.collate_fn)
    bound = float(rows.norm(dim=1).median())
    module = private(case.network, task=name, noise_multiplier=0, clipping=ConstantClipping(bound))
    (gradient,) = fit(module, loader, max_steps=1).gradients
    assert_close(gradient * len(rows), clipped(rows, bound).sum(0), rtol=1e-4, atol=1e-5)
    assert not [fact for fact in module.facts.known() if "counts" in fact]


@pytest.mark.parametrize("name", NAMES)
def test_an_extreme_record_adds_its_own_clipped_gradient_and_nothing_else(name):
    case = problem(name)
    model, collate = case.network, case.loader().collate_fn
    if name in ("causal_lm", "preference"):
        (extreme,) = (sample | {"group": torch.tensor(0)} for sample in texts(name, [40]))
    else:
        inputs, target, group = case.samples[0]
        extreme = 3 * inputs, 1e6 * target if name == "regression" else target, group
    without, added = (released_sum(model, case.samples + more, collate, 1e-3, task=name) for more in ([], [extreme]))
    assert_close(added - without, clipped(one_by_one(model, name, [extreme], collate), 1e-3)[0], rtol=0, atol=1e-4)
    assert (added - without).norm() <= 1 + 1e-4


@pytest.mark.parametrize("name", ["regression", "segmentation", "causal_lm", "preference"])
def test_draws_without_records_are_steps_of_noise(name):
    case = problem(name)
    watch = fit(private(case.network, task=name, sample_rate=1e-9), case.loader(), max_steps=2)
    assert len(watch.gradients) == 2 and all(gradient.isfinite().all() for gradient in watch.gradients)


class Counts(Task):
    def losses(self, outputs, target):
        return F.poisson_nll_loss(outputs[:, 0], target, reduction="none")

    def scores(self, outputs, target):
        return {"loss": self.losses(outputs, target)}

    def summarise(self, columns):
        return {"loss": columns["loss"].mean()}


def test_a_users_own_task_is_served_unless_it_couples_records(fast_only):
    class Centred(Counts):
        def unpack(self, batch):
            unpacked = super().unpack(batch)
            return unpacked._replace(target=unpacked.target - unpacked.target.float().mean())

    class Relative(Counts):
        def losses(self, outputs, target):
            return super().losses(outputs, target) / (1 + target.sum())

    model, samples = nn.Linear(4, 1), list(zip(torch.randn(9, 4), 5 * torch.arange(9), strict=True))
    rows = one_by_one(model, Counts(), samples, torch.utils.data.default_collate)
    assert_close(released_sum(model, samples, None, 20, task=Counts()), clipped(rows, 20).sum(0))
    for task in (Centred(), Relative()):
        with pytest.raises(ValueError, match="couples records"):
            released_sum(model, samples, None, 20, task=task)


def pad_left(samples):
    def flipped(batch):
        return {key: values.flip(-1) if key != "labels" else values for key, values in batch.items()}

    return flipped(pad([flipped(sample) for sample in samples]))


def pad_to_20(samples):
    return {key: values[1:] for key, values in pad([*texts(lengths=[20]), *samples]).items()}


def as_tuple(samples):
    batch = pad(samples)
    return {key: batch[key] for key in ("input_ids", "attention_mask")}, batch["labels"]


@pytest.mark.parametrize("collate", [pad, pad_left, pad_to_20, as_tuple])
def test_any_padding_gives_the_gradients_of_unpadded_records(collate, fast_only):
    model, samples = Tokens(2, pooled=True).double(), texts()
    expected = clipped(one_by_one(model, "multiclass", samples, pad), 0.5).sum(0)
    assert_close(released_sum(model, samples, collate, 0.5, max_physical_batch_size=2), expected)


def test_norms_come_in_the_order_of_the_records():
    model, samples = Tokens(2, pooled=True), texts()
    _, norms = clipped_gradients(model, *as_tuple(samples), ConstantClipping())
    assert_close(norms, one_by_one(model, "multiclass", samples, pad).norm(dim=1))


class Pooled(Tokens):
    def __init__(self, pool):
        super().__init__(2, pooled=True)
        self.pool = pool

    def forward(self, input_ids, attention_mask):
        return self.head(self.pool(self.embedding(input_ids), attention_mask[..., None]))


@pytest.mark.parametrize("pool", [lambda x, _: x.mean(1), lambda x, _: x.amax(1), lambda x, mask: (x * mask).mean(1)])
def test_a_network_that_reads_padding_needs_a_fixed_length(pool):
    model, samples = Pooled(pool).double(), texts()
    with pytest.raises(ValueError, match="amount of padding"):
        released_sum(model, samples, pad, 0.5)
    # The long record is not among those that are looked at before the first step.
    with pytest.raises(ValueError, match="amount of padding"):
        released_sum(model, texts(lengths=[5, 9, *[5] * 30]), pad, 0.5)
    expected = clipped(one_by_one(model, "multiclass", samples, pad_to_20), 0.5).sum(0)
    assert_close(released_sum(model, samples, pad_to_20, 0.5), expected)


def test_a_network_that_counts_the_batchs_tokens_is_refused():
    with pytest.raises(ValueError, match="network couples records"):
        released_sum(Pooled(lambda x, mask: (x * mask).sum(1) / mask.sum()), texts(), pad_to_20, 1)


def test_padding_to_the_longest_is_refused_without_a_mask_and_on_the_left_of_a_whole_draw():
    def without_mask(samples):
        return pad(samples)["input_ids"], pad(samples)["labels"]

    def unpack_on_the_left(batch):
        order = batch["attention_mask"].argsort(dim=1, stable=True)
        return as_task("multiclass").unpack(batch | {key: batch[key].gather(1, order) for key in list(batch)[:2]})

    with pytest.raises(ValueError, match="attention_mask"):
        released_sum(Tokens(2, pooled=True), texts(), without_mask, 1)
    with pytest.raises(ValueError, match="on the left"):
        released_sum(Tokens(2, pooled=True), texts(), pad, 1, unpack=unpack_on_the_left)


def hugging_face(family, task, tuning):
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    # 20 positions, so that no record may be padded up to a round width beyond the longest.
    config = transformers.AutoConfig.for_model(
        family, vocab_size=7, max_position_embeddings=20, pad_token_id=0 if family == "bert" else 6, **sizes
    )
    config.num_labels, config.initializer_range = 1 if task == "preference" else 2, 0.3
    head = "AutoModelForCausalLM" if task == "causal_lm" else "AutoModelForSequenceClassification"
    model = getattr(transformers, head).from_config(config)
    if tuning == "lora":
        layers = {"bert": ["query", "value"], "gpt2": ["c_attn"], "llama": ["q_proj", "v_proj"]}[family]
        lora = peft.LoraConfig(r=2, target_modules=layers, init_lora_weights=False, fan_in_fan_out=family == "gpt2")
        peft.inject_adapter_in_model(lora, model)
    elif tuning == "bias":
        for name, weight in model.named_parameters():
            weight.requires_grad_(name.endswith("bias"))
    return model.double().eval()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "task", "tuning"),
    [
        *(("bert", "multiclass", tuning) for tuning in ("lora", "bias", "all")),
        *(("gpt2", "causal_lm", tuning) for tuning in ("lora", "bias", "all")),
        ("bert", "preference", "all"),
        ("gpt2", "preference", "lora"),
        ("llama", "causal_lm", "lora"),
    ],
)
def test_hugging_face_networks_keep_the_fast_path_with_a_mask(family, task, tuning, fast_only):
    model, samples = hugging_face(family, task, tuning), texts(task)
    rows = one_by_one(model, task, samples, pad)
    bound = float(rows.norm(dim=1).median())
    assert_close(released_sum(model, samples, pad, bound, task=task), clipped(rows, bound).sum(0), rtol=1e-5, atol=1e-6)


def test_the_slow_route_is_explained_and_takes_mappings(caplog):
    model, samples = Pooled(lambda x, mask: (x if mask.all() else x * mask).sum(1)).double(), texts()
    logger = logging.getLogger("lightning.pytorch.lightning_robust")
    logger.addHandler(caplog.handler)
    try:
        total = released_sum(model, samples, pad, 0.5)
    finally:
        logger.removeHandler(caplog.handler)
    assert_close(total, clipped(one_by_one(model, "multiclass", samples, pad), 0.5).sum(0))
    assert "3 of 3 trained parameters" in caplog.text and f"{__name__} reads a tensor's value" in caplog.text


class Noisy(Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return torch.randn(16) + index, index % 3, index


class Mixed(nn.Module):
    """One parameter for each route."""

    def __init__(self):
        super().__init__()
        self.first, self.weight = nn.Linear(16, 24), nn.Parameter(torch.randn(24, 3))

    def forward(self, inputs):
        return self.first(inputs).tanh() @ self.weight


@pytest.mark.parametrize("limit", [None, 2, 7])
def test_views_are_averaged_before_clipping(limit):
    model, reference = Mixed(), Mixed()
    reference.load_state_dict(model.state_dict())
    module = private(model, augmentations=3, clipping=ConstantClipping(5.0), noise_multiplier=0)
    module.max_physical_batch_size = limit
    watch = fit(module, DataLoader(Noisy(), 6), max_steps=1)
    ((inputs, target, index),) = watch.batches
    assert index.tolist() == sorted(3 * list(range(6))) and len(inputs.unique(dim=0)) == 18
    views = zip(inputs.split(3), target.split(3), strict=True)
    rows = torch.stack([gradient_of(reference, F.cross_entropy(reference(x), y)) for x, y in views])
    assert_close(watch.gradients[0] * 6, clipped(rows, 5.0).sum(0), rtol=1e-4, atol=1e-5)


def test_views_of_padded_text_stay_with_their_record(fast_only):
    model, samples = Tokens(2, pooled=True).double(), texts()
    with pytest.warns(UserWarning, match="comes out the same"):
        total = released_sum(model, samples, pad, 0.5, augmentations=2)
    assert_close(total, clipped(one_by_one(model, "multiclass", samples, pad), 0.5).sum(0))


@pytest.mark.filterwarnings("ignore:With augmentations")
def test_equal_views_change_neither_the_steps_nor_epsilon():
    modules = [private(network(), augmentations=views, insecure_seed=0) for views in (1, 4)]
    modules[1].model.load_state_dict(modules[0].model.state_dict())
    once, often = (fit(module, numbered(), max_steps=3) for module in modules)
    assert_close(often.gradients, once.gradients)
    assert often.bounds == pytest.approx(once.bounds)
    assert modules[0].privacy_statement()["phases"] == modules[1].privacy_statement()["phases"]
    with pytest.raises(ValueError, match="augmentations"):
        private(augmentations=0)
