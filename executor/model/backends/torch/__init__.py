"""The reference kernels, in plain torch. Every faster kernel is compared with these."""
