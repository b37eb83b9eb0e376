# DPO with style-PMH on a 7B model: 240 pairs, one epoch, weight 0.7 and cap 0.3, as the paper's author describes it.
# The choice of model, the adapter, the learning rate and the batch are this library's. Needs the hf extra.
# Each line of the table has a prompt in the model's chat template, two answers, and each answer in another style.
model:
  class_path: DPO
  init_args:
    model: hf:Qwen/Qwen2.5-7B-Instruct
    pretrained: true
    model_options: {max_length: 1024, activation_checkpointing: true}
    adapter: {class_path: lightning_robust.models.LoRA, init_args: {rank: 16}}
    checkpoint_weights: trained
    beta: 0.1
    learning_rate: 5.0e-5
    penalties:
      - class_path: lightning_robust.penalties.StylePenalty
        init_args: {weight: 0.7, keep: states, cap: 0.3}
data:
  class_path: SourceDataModule
  init_args:
    source:
      class_path: Preferences
      init_args:
        path: data/style_pairs/train.jsonl
        test_path: data/style_pairs/test.jsonl
        rewrites: [chosen_rewrite, rejected_rewrite]
    batch_size: 2
    val_fraction: 0
trainer:
  max_epochs: 1
  accumulate_grad_batches: 4
  precision: bf16-mixed
