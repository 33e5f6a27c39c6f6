"""The batched interface to envs, and adapters for upstream's APIs and libraries."""
