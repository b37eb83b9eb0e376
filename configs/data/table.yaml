# Your own CSV, Parquet or xlsx. Set --data.source.path, --data.source.target and --data.source.group.
data:
  class_path: DemographicDataModule
  init_args:
    source:
      class_path: Table
      init_args:
        path: data/table.csv
        target: label
        group: group
    batch_size: 128
