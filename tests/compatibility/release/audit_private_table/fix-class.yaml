# Class “late” is 83 points behind the others.
# Training again on the same records spends privacy again, and the two ε add up.
# The model was trained with DPSGD already, so this may gain little.
seed_everything: 0
model:
  class_path: DPSGD
  init_args:
    model: mlp
    model_options:
      hidden:
      - 6
    learning_rate: 0.02
    target_delta: 0.0001
    batch_norm: auto
    target_epsilon: 4.0
    clipping:
      class_path: lightning_robust.privacy.BoundedAdaptiveClipping
      init_args:
        lower_bound: 2.0
data:
  class_path: lightning_robust.data.DemographicDataModule
  init_args:
    source:
      class_path: lightning_robust.data.sources.Table
      init_args:
        path: rows.csv
        target: outcome
        group: sex
        test_path: null
        split: null
        unit: null
        name: null
        image: null
        image_root: null
        size: 224
        channels: 3
        mirror_keeps_label: true
        drop_incomplete: false
        missing_values: null
        match_case: false
        decimal: null
        encoding: null
        worksheet: null
        features:
        - amount
        - hours
        - city
        - sex
        ignore: null
        categorical: null
        fit_on: null
        where: null
        rename_classes: null
        rename_groups: null
    batch_size: 64
    eval_batch_size: null
    val_fraction: 0.1
    test_fraction: 0.4
    seed: 0
    augmentation: true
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
