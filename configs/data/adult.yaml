# Adult: income by sex. Downloads its two files.
data:
  class_path: DemographicDataModule
  init_args:
    source:
      class_path: Adult
      init_args:
        root: data/adult
        target: income
        group: sex
    batch_size: 256
