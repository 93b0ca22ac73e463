"""`tune` and `finetune`, which write a strategy table for a data set and a time budget."""
