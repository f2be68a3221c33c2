"""The engines that run on torch are built from these layers."""
