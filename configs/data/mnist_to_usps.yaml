# Train on MNIST and deploy on USPS, given as images in data/usps/{train,test}/<digit>/.
data:
  class_path: ShiftedDataModule
  init_args:
    source: {class_path: MNIST, init_args: {root: data}}
    shifted_source: {class_path: ImageFolder, init_args: {root: data/usps, channels: 1}}
    augmentation: false
    batch_size: 128
    eval_batch_size: 1000
