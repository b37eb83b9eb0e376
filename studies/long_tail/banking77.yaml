# Banking77 thinned to a ratio of 50, with a cosine head on frozen MiniLM that starts from the class means.
data:
  class_path: LongTailedDataModule
  init_args:
    source:
      class_path: FrozenFeatures
      init_args:
        source:
          class_path: Table
          init_args: {path: data/banking77/train.csv, test_path: data/banking77/test.csv, text: text, target: category}
        model: hf:sentence-transformers/all-MiniLM-L6-v2
        cache_dir: runs/features
    imbalance_ratio: 50
    batch_size: 128
    eval_batch_size: 1000
trainer:
  max_epochs: 10
  limit_val_batches: 0
  callbacks: [{class_path: LongTailEvaluation}]
shared:
  model: linear
  cosine_head: true
  learning_rate: 0.003
  scheduler: {class_path: CosineDecay}
methods:
  Balanced Softmax:
    model: configs/method/balanced_softmax.yaml
    candidates:
      - {learning_rate: 0.001}
      - {learning_rate: 0.0003}
      - {learning_rate: 0.001, criterion.prior_scale: 1.5}
      - {learning_rate: 0.0003, criterion.prior_scale: 1.5}
  ERM:
    class_path: ERM
    candidates: [{learning_rate: 0.00003}, {learning_rate: 0.0001}, {learning_rate: 0.0003}, {learning_rate: 0.001}]
  CAR:
    class_path: CAR
    candidates: &penalties
      - {learning_rate: 0.001}
      - {learning_rate: 0.0003}
      - {learning_rate: 0.001, weight: 2.0, frequency_offset: 0.001, present_only: true, margin: 2.0}
      - {learning_rate: 0.0003, weight: 2.0, frequency_offset: 0.001, present_only: true, margin: 2.0}
  CAR + Balanced Softmax:
    model: configs/method/car_cosine_head.yaml
    candidates: *penalties
select: [balanced_accuracy, worst_tenth_accuracy]
metrics: [balanced_accuracy, worst_tenth_accuracy, few_shot_accuracy]
seeds: 5
output_dir: runs/long_tail/banking77
