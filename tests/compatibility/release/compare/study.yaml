data:
  class_path: DemographicDataModule
  init_args:
    source:
      class_path: Table
      init_args:
        path: rows.csv
        target: outcome
        group: sex
        features:
        - amount
        - hours
        - city
        - sex
    test_fraction: 0.4
trainer:
  max_epochs: 2
  accelerator: cpu
shared:
  model: linear
  learning_rate: 0.05
methods:
  ERM: ERM
  resampled:
    class_path: ERM
    init_args: {}
    data:
      sampling: class_balanced
  CAR:
    class_path: CAR
    init_args: {}
    candidates:
    - weight: 0.5
    - weight: 2
seeds: 2
