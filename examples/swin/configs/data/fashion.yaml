# @package _global_
# Fashion-MNIST (Xiao, Rasul and Vollgraf 2017; MIT licence), as installed by Debian's dataset-fashion-mnist.
defaults: [images, _self_]
data:
  train:
    - /usr/share/datasets/fashion-mnist/train-images-idx3-ubyte.gz
    - /usr/share/datasets/fashion-mnist/train-labels-idx1-ubyte.gz
  test:
    - /usr/share/datasets/fashion-mnist/t10k-images-idx3-ubyte.gz
    - /usr/share/datasets/fashion-mnist/t10k-labels-idx1-ubyte.gz
  patch: 2  # With larger patches, a single window would cover the image.
  batch_examples: 64
