# iNaturalist 2018 from its list files. Add --data.val_fraction 0 to train on all of it.
data:
  class_path: LongTailedDataModule
  init_args:
    source:
      class_path: INaturalist2018
      init_args:
        root: data/inaturalist2018
        size: 256
    batch_size: 256
    num_workers: 8
    augmentation:
      - class_path: torchvision.transforms.v2.RandomResizedCrop
        init_args:
          size: 224
      - class_path: torchvision.transforms.v2.RandomHorizontalFlip
    eval_transform:
      class_path: torchvision.transforms.v2.CenterCrop
      init_args:
        size: 224
