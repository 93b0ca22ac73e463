"""Connects the ranks of a job. This is the only package that imports Horovod and mpi4py."""
