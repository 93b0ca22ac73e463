"""The ranks of a job: the only package that imports Horovod and mpi4py."""
