# Generated images of shapes.
format: demo
image_size: null
