# ImageNet-LT from its three list files, used as it is.
data:
  class_path: LongTailedDataModule
  init_args:
    source:
      class_path: ImageNetLT
      init_args:
        root: data/imagenet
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
