"""The operations of a step as Triton kernels. Only `checking` can be imported without Triton."""
