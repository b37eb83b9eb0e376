# Ablation on CIFAR-100-LT: the simplex geometry alone, with ordinary PGD.
# The attack and the default weights are the paper's. Network, ratio, optimizer, length and warm-up are our choice.
model:
  class_path: MCAT
  init_args:
    model: resnet18
    attack:
      class_path: PGD
      init_args:
        eps: 8/255
        step_size: 2/255
        steps: 10
    manifold_weight: 0.0
    geometry_weight: 0.003
    warmup_epochs: 20
    optimizer:
      class_path: torch.optim.SGD
      init_args:
        lr: 0.1
        momentum: 0.9
        weight_decay: 0.0005
    scheduler:
      class_path: lightning_robust.schedules.StepDecay
data:
  class_path: LongTailedDataModule
  init_args:
    source:
      class_path: CIFAR100
      init_args:
        root: data
    imbalance_ratio: 100
    val_fraction: 0
    batch_size: 128
trainer:
  max_epochs: 100
