"""Object stores: addresses, clients, transfers and the lease. This package knows nothing about runs or shards."""
