# Street scenes in 11 classes. The frames are in train/, val/ and test/, and their masks in trainannot/ and so on.
model:
  class_path: ERM
  init_args: {model: resnet18, pretrained: true, task: segmentation}
data:
  class_path: SourceDataModule
  init_args:
    source:
      class_path: Table
      init_args:
        path: data/camvid
        pattern: "{split}/{frame}.jpg"
        split: split
        image: file
        mask: "{split}annot/{frame}.png"
        target: []  # The masks are the targets.
        class_names: data/camvid/classes.txt
        ignore_label: void
        size: [96, 128]
    batch_size: 8
trainer:
  max_epochs: 8
