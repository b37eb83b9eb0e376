# Long-tailed CIFAR-100 at ratio 100, from class folders: a linear head on frozen ResNet-18 features.
data:
  class_path: LongTailedDataModule
  init_args:
    source:
      class_path: FrozenFeatures
      init_args:
        source: {class_path: ImageFolder, init_args: {root: data/cifar100}}
        model: resnet18
        input_size: 96
        preprocessing: resize
    imbalance_ratio: 100
    batch_size: 256
    eval_batch_size: 2000
trainer:
  max_epochs: 15
  limit_val_batches: 0
  callbacks: [{class_path: LongTailEvaluation}]
shared:
  model: linear
  scheduler: {class_path: CosineDecay}
methods:
  ERM:
    class_path: ERM
    candidates: [{learning_rate: 0.003}, {learning_rate: 0.01}, {learning_rate: 0.03}]
  Balanced Softmax:
    model: configs/method/balanced_softmax.yaml
    candidates: [{learning_rate: 0.0015}, {learning_rate: 0.003}, {learning_rate: 0.006}]
  CAR:
    class_path: CAR
    candidates:
      - {learning_rate: 0.01}
      - {learning_rate: 0.01, weight: 2.0, frequency_offset: 0.001, present_only: true}
      - {learning_rate: 0.003, weight: 2.0, frequency_offset: 0.001, present_only: true, margin: 2.0}
  CAR, worst-class norm:
    model: configs/method/car_worst_class.yaml
    candidates:
      - {learning_rate: 0.003}
      - {learning_rate: 0.0015}
      - {learning_rate: 0.003, weight: 2.0, ema_decay: 0.9, present_only: true}
  Balanced Softmax, stronger prior:
    model: configs/method/balanced_softmax.yaml
    candidates:
      - {learning_rate: 0.003, criterion: {init_args: {prior_scale: 1.25}}}
      - {learning_rate: 0.003, criterion: {init_args: {prior_scale: 1.4}}}
      - {learning_rate: 0.002, criterion: {init_args: {prior_scale: 1.25}}}
baseline: Balanced Softmax
select: [balanced_accuracy, worst_tenth_accuracy]
metrics: [balanced_accuracy, worst_tenth_accuracy, many_shot_accuracy, few_shot_accuracy]
seeds: 5
output_dir: runs/long_tail_cifar100
