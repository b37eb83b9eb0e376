from lightning_robust.privacy import BoundedAdaptiveClipping
from tests.contract.cases import Case

CASES = {
    "DPSGD": Case(
        arguments=lambda: {"noise_multiplier": 0.6, "clipping": BoundedAdaptiveClipping(0.2), "insecure_seed": 0},
        exempt={
            "test_equals_its_baseline_at_zero_strength": "draws its own batches; tests/privacy replays them to ERM",
            "test_loop_equals_the_automatic_one": "has no loss to backpropagate; tests/privacy replays its batches",
            "test_batch_norm_sees_each_batch_once_and_frozen_layers_stay_frozen": "replaces or freezes BatchNorm",
        },
    )
}
