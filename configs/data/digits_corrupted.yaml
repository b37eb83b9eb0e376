# The digits under snow, noise and blur. Light and heavy strokes stand in for demographic groups.
data:
  class_path: CorruptedDataModule
  init_args:
    corruptions: [snow, gaussian_noise, gaussian_blur]
    severities: [1, 2, 3, 4, 5]
