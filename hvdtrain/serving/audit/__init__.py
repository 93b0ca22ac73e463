"""`hvdtrain audit`: finds labels that are probably wrong, and near copies, by a pretrained model's features."""
