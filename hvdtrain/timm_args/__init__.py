"""`hvdtrain import-args`: turns the args.yaml of timm's train.py into a table that trains as timm would."""
