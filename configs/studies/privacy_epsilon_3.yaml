# The Fashion-MNIST recipe at ε = 3 over seeds, for comparison with Tramèr and Boneh's end-to-end CNN.
data:
  class_path: SourceDataModule
  init_args:
    source: {class_path: FashionMNIST, init_args: {root: data}}
    augmentation: false
    val_fraction: 0
    batch_size: 2048
    eval_batch_size: 500
trainer: {max_epochs: 40, limit_val_batches: 0}
methods:
  DPSGD: configs/recipes/dpsgd_fashion_mnist.yaml
metrics: [accuracy, worst_class_accuracy, epsilon]
seeds: 3
output_dir: runs/privacy_epsilon_3
