# The built-in detector, on any timm backbone with feature maps at strides 8, 16 and 32.
loader: yolo
backbone: mobilenetv4_conv_small.e2400_r224_in1k
pretrained: true
width: 64
weights: null
