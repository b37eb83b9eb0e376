# The digits, with light and heavy strokes as stand-in groups. Needs no download.
data:
  class_path: DemographicDataModule
