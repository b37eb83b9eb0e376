candidates:
  learning_rate:
  - 0.02
  - 0.05
data:
  class_path: DemographicDataModule
  init_args:
    source:
      class_path: Table
      init_args:
        features:
        - amount
        - hours
        - city
        - sex
        group: sex
        path: rows.csv
        target: outcome
    test_fraction: 0.4
mean_runs: 2
model:
  class_path: DPSGD
  init_args:
    learning_rate: 0.02
    model: mlp
    model_options:
      hidden:
      - 6
    target_delta: 0.0001
    target_epsilon: 4.0
trainer:
  accelerator: cpu
  max_epochs: 3
