# 77 intents of bank customers, with 35 to 187 examples each. MiniLM is tuned through LoRA. Needs the hf extra.
model:
  class_path: ERM
  init_args:
    model: hf:sentence-transformers/all-MiniLM-L6-v2
    pretrained: true
    adapter: {class_path: lightning_robust.models.LoRA, init_args: {rank: 8}}
    learning_rate: 0.003
data:
  class_path: SourceDataModule
  init_args:
    source:
      class_path: Table
      init_args: {path: data/banking77/train.csv, test_path: data/banking77/test.csv, text: text, target: category}
    batch_size: 32
trainer:
  max_epochs: 2
