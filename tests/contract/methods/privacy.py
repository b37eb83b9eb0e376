from lightning_robust.privacy import BoundedAdaptiveClipping
from tests.contract.cases import Case

CASES = {
    "DPSGD": Case(
        arguments=lambda: {
            "noise_multiplier": 0.4,
            "clipping": BoundedAdaptiveClipping(1.0, initial_bound=2.0),
            "insecure_seed": 0,
        },
        exempt={
            "test_two_ranks_stay_equal": "its data lists records twice, which is refused; tests/privacy has two ranks",
            "test_gradient_clipping_sets_the_step_length": "refuses fp16; tests/privacy covers the other precisions",
            "test_equals_its_baseline_at_zero_strength": "draws its own batches; tests/privacy replays them to ERM",
            "test_loop_equals_the_automatic_one": "has no loss to backpropagate; tests/privacy replays its batches",
            "test_batch_norm_sees_each_batch_once_and_frozen_layers_stay_frozen": "replaces or freezes BatchNorm",
        },
    )
}
