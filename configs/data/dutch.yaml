# The Dutch census: occupation by sex.
data:
  class_path: DemographicDataModule
  init_args:
    source:
      class_path: Dutch
      init_args:
        root: data/dutch
        target: occupation
        group: sex
    batch_size: 256
