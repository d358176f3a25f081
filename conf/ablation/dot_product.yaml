# @package _global_
# Monroy and Ommer, equation 15: the plain product of masked features, without prototypes.
task:
  matching:
    kernel: dot_product
