# Your own images, a folder per class. Set the place with --data.source.root.
data:
  class_path: SourceDataModule
  init_args:
    source:
      class_path: ImageFolder
      init_args:
        root: data/images
