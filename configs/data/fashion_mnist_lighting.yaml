# Fashion-MNIST, scored both clean and under a smooth change of lighting.
data:
  class_path: ShiftedDataModule
  init_args:
    source: {class_path: FashionMNIST, init_args: {root: data}}
    shift: {class_path: LightingShift, init_args: {strength: 0.4, components: 8}}
    augmentation: false
    batch_size: 128
    eval_batch_size: 1000
