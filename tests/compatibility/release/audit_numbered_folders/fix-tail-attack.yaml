# An attack of 0.2 overturns most right answers.
seed_everything: 0
model:
  class_path: AdversarialTraining
  init_args:
    model: mlp
    model_options:
      hidden:
      - 6
    learning_rate: 0.02
    attack:
      class_path: lightning_robust.attacks.PGD
      init_args:
        eps: '0.2'
        bounds:
        - 0.0
        - 1.0
    criterion:
      class_path: lightning_robust.losses.BalancedSoftmaxLoss
      init_args:
        prior_scale: 1.1
        discount: 0.5
data:
  class_path: lightning_robust.data.SourceDataModule
  init_args:
    source:
      class_path: lightning_robust.data.sources.ImageFolder
      init_args:
        root: photos
        size: null
        channels: 3
        mirror_keeps_label: true
    batch_size: 64
    eval_batch_size: null
    val_fraction: 0.1
    test_fraction: 0.2
    seed: 0
    augmentation: false
    eval_transform: null
    mixing: null
    mixing_alpha: 1.0
    sampling: shuffle
    test_source: null
    test_names: null
    predict_path: null
    num_workers: 0
    persistent_workers: false
    pin_memory: null
trainer:
  max_epochs: 15
