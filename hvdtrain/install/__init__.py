"""Finds this machine's GPUs, CUDA and MPI, and builds Horovod for them. Never imports TensorFlow."""
