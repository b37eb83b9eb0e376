# Logistic regression on Adult. The paper runs ε = 1, 2 and 4, and tunes the rate, which is our choice here.
model:
  class_path: DPSGD
  init_args:
    model: linear
    target_epsilon: 2.0
    max_physical_batch_size: null
    clipping:
      class_path: BoundedAdaptiveClipping
      init_args: {lower_bound: 0.1}
    optimizer:
      class_path: torch.optim.SGD
      init_args: {lr: 2.0}
data:
  class_path: DemographicDataModule
  init_args:
    source:
      class_path: Adult
      init_args: {root: data/adult}
    val_fraction: 0
    batch_size: 6000
    eval_batch_size: 500
trainer:
  max_epochs: 50
