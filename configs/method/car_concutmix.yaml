# CAR on top of ConCutMix, for images.
model:
  class_path: ConCutMix
  init_args:
    penalties:
      - class_path: ConfusionSpectralPenalty
