# ConCutMix: class-balanced CutMix with semantic labels and a contrastive branch, for images.
model:
  class_path: ConCutMix
