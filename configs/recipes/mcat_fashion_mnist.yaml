# MCAT on long-tailed Fashion-MNIST, from 3,000 images down to 60, against a budget of 0.1.
model:
  class_path: MCAT
  init_args:
    model: mlp
    attack:
      class_path: PGD
      init_args:
        eps: 0.1
        steps: 5
    warmup_epochs: 4
    learning_rate: 0.002
    scheduler:
      class_path: lightning_robust.schedules.StepDecay
data:
  class_path: LongTailedDataModule
  init_args:
    source:
      class_path: FashionMNIST
      init_args:
        root: data
    imbalance_ratio: 50
    max_per_class: 3000
    batch_size: 64
    eval_batch_size: 1000
    augmentation: false
trainer:
  max_epochs: 14
