# Any timm classifier.
loader: timm
name: mobilenetv4_conv_small.e2400_r224_in1k
pretrained: true
weights: null
