# CheXpert's frontal views: pleural effusion by sex, without uncertain labels, split by patient.
data:
  class_path: DemographicDataModule
  init_args:
    source:
      class_path: CheXpert
      init_args:
        root: data/chexpert
        target: Pleural Effusion
        group: Sex
        where: Frontal/Lateral == Frontal
        uncertain: drop
        size: 224
    batch_size: 64
