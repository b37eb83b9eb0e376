# CAR on Tiny ImageNet with a long tail, ViT-S from scratch. The other settings follow cifar100_lt.yaml.
model:
  class_path: CAR
  init_args:
    model: vit_small_patch16_224
    model_options: {input_size: 224}
    optimizer:
      class_path: torch.optim.AdamW
      init_args: {lr: 3.0e-4, weight_decay: 0.05}
    scheduler:
      class_path: CosineDecay
      init_args: {warmup: 0.025}
data:
  class_path: LongTailedDataModule
  init_args:
    source:
      class_path: TinyImageNet
      init_args:
        root: data
    imbalance_ratio: 100
    batch_size: 128
    val_fraction: 0
trainer:
  max_epochs: 200
  callbacks:
    - class_path: lightning_robust.callbacks.LongTailEvaluation
      init_args: {train_gap: true}
