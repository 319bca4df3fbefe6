"""Fine-tuning, evaluation and export, each from its files to its result. Commands call them and print."""
