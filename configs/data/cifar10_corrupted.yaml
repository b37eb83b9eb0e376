# CIFAR-10 under the 15 common corruptions, generated. For the released files add --data.released data/CIFAR-10-C.
data:
  class_path: CorruptedDataModule
  init_args:
    datamodule:
      class_path: SourceDataModule
      init_args:
        source:
          class_path: CIFAR10
          init_args: {root: data}
        batch_size: 128
        eval_batch_size: 500
    corruptions: common
    during_fit: false
