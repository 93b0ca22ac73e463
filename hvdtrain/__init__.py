"""A Horovod launcher and trainer for large ImageNet jobs."""
