# First-year grades of law students, scored by race. PF, the bar exam, comes later and so is no feature.
model:
  class_path: ERM
  init_args: {model: mlp, task: regression}
data:
  class_path: DemographicDataModule
  init_args:
    source:
      class_path: Table
      init_args:
        path: data/tabular_regression/law_school.csv
        target: ZFYA
        task: regression
        group: race
        features: [LSAT, UGPA]
    val_fraction: 0.2  # With less, the smaller groups are too few for `repair` to see their errors.
    batch_size: 128
trainer:
  max_epochs: 10
